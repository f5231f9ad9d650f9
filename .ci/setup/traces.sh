# A real Arize Phoenix for tests/tracing/test_phoenix.py, in an environment of its own.
phoenix_venv="${TMPDIR:-/tmp}/turntape-phoenix"
uv venv --quiet --clear --python .venv/bin/python "$phoenix_venv"
uv pip install --quiet --python "$phoenix_venv/bin/python" arize-phoenix==23.7.0
export TEST_PHOENIX_PYTHON="$phoenix_venv/bin/python"
