#!/usr/bin/env bash
# Installs the last commit from a wheel and from a git URL, and takes each through a user's first hour,
# outside the checkout. The dependencies are those of the Python that is given.
#
#     tools/try_install.sh .venv/bin/python [wheel] [git]
set -euo pipefail
repository=$(cd "$(dirname "$0")/.." && pwd)
python=$("${1:?Name a Python that has the dependencies of pyrl.}" -c 'import sys; print(sys.executable)')
shift
[ $# -gt 0 ] || set -- wheel git

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
unset PYTHONPATH PYRL_DEMO_DIR
export XDG_STATE_HOME="$scratch/state"
commit=$(git -C "$repository" rev-parse HEAD)
git clone --quiet "$repository" "$scratch/clone"
git -C "$scratch/clone" checkout --quiet "$commit"
dependencies=$("$python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')

for source in "$@"; do
    echo "== From $source"
    venv="$scratch/$source-venv"
    "$python" -m venv --without-pip "$venv"
    # A plain path, so that an editable pyrl among the dependencies is not found.
    echo "$dependencies" >"$("$venv/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/deps.pth"
    if [ "$source" = wheel ]; then
        "$python" -m pip wheel --quiet --no-deps --wheel-dir "$scratch/dist" "$scratch/clone"
        package=$(echo "$scratch"/dist/*.whl)
    else
        package="git+file://$scratch/clone@$commit"
    fi
    "$venv/bin/python" -m pip install --quiet --no-deps --ignore-installed "$package"

    mkdir "$scratch/$source"
    cd "$scratch/$source"
    "$venv/bin/python" -c 'import sys, pyrl; assert pyrl.__file__.startswith(sys.prefix), pyrl.__file__'
    pyrl="$venv/bin/pyrl"
    "$pyrl" configs | grep '^quickstart'
    "$pyrl" configs train_cfg.n_steps
    "$pyrl" new puck
    short=(--cfg-options train_cfg.total_steps=1000 eval_cfg.num=10)
    "$pyrl" run puck/puck_config.py --seed 0 --work-dir first "${short[@]}"
    "$pyrl" sweep puck/puck_config.py --grid agent_cfg.clone_cfg.steps=10,300 --work-dir study "${short[@]}"
    "$pyrl" eval study --compare
    "$pyrl" report study --test -o report.html -o table.tex -o curves.pdf
    "$pyrl" export first/models/model_final.ckpt policy.onnx
    test -s report.html -a -s table.tex -a -s curves.pdf -a -s policy.onnx
done
echo "Every command worked."
