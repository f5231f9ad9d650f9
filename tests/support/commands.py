import subprocess


def run_command(*command, **options):
    """Assert that `command` succeeds, and return its standard output."""
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
