#!/usr/bin/env bash
# Regenerate the committed stubs. With a folder as the argument, write them there instead.
#
# Stubs run on no older grpcio and protobuf than their generator's, so an old generator keeps the package's
# bounds wide. It needs a protobuf as old as itself, and so an environment of its own, which is made once.
# Its wheels are for Python 3.12 or earlier: on a later one, set PYTHON=python3.12.
set -euo pipefail
cd "$(dirname "$0")"
out=${1:-.}

pin=grpcio-tools==1.62.3
generator="${XDG_CACHE_HOME:-$HOME/.cache}/veilsearch/generator"
if [ "$(cat "$generator/pin" 2>/dev/null)" != "$pin" ]; then
    "${PYTHON:-python3}" -m venv --clear "$generator"
    "$generator/bin/pip" install -q --disable-pip-version-check "$pin" 'setuptools<80'
    echo "$pin" >"$generator/pin"
fi

"$generator/bin/python" -m grpc_tools.protoc -I . --python_out="$out" --grpc_python_out="$out" \
    --mypy_out="quiet:$out" --mypy_grpc_out="quiet:$out" veilsearch/v1/*.proto
