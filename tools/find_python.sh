#!/bin/sh
# Prints the path of a working Python of the first of the given versions that is installed.
for version in "$@"; do
    for candidate in python3 python "python$version" "${PYENV_ROOT:-$HOME/.pyenv}"/versions/"$version".*/bin/python; do
        "$candidate" -c "import ensurepip, sys; assert sys.version.startswith('$version.'); print(sys.executable)" \
            2>/dev/null && exit 0
    done
done
echo "Found no Python $1 with its venv module (tried: $*). Install it, for example with" \
    "'apt install python$1-venv', 'conda create -n pyrl python=$1' or 'pyenv install $1'," \
    "or name it: make PYTHON=/path/to/python" >&2
exit 1
