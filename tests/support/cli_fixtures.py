"""A fixture that runs the command in the test's own process, which avoids an interpreter start-up."""

import sys

import pytest

from samplecx.cli.app import main


@pytest.fixture
def run_main(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments, exit_status=0):
        monkeypatch.setattr(sys, "argv", ["samplecx", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        output = capsys.readouterr()
        assert (exit_info.value.code or 0) == exit_status, output.err
        return output

    return run_command
