#!/bin/sh
# Usage: make_venv.sh PYTHON FOLDER CONSTRAINTS EXTRAS. Installs this checkout at the tested versions.
set -eu
[ -n "$1" ] || exit 2
[ -x "$2/bin/pip" ] || "$1" -m venv "$2"
echo "Installing into $2; this takes a few minutes."
# torch goes first and alone, so that no other package chooses its version.
"$2/bin/pip" install --quiet --disable-pip-version-check "$(grep '^torch==' "$3")"
"$2/bin/pip" install --quiet --disable-pip-version-check --constraint "$3" --editable ".[$4]"
# yapf writes a cache on its first import, which is not safe in several processes at once.
"$2/bin/python" -c "import yapf"
