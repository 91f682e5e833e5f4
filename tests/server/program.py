"""`aiquery serve` as a process of its own."""

import subprocess
import sys


class ServeProgram:
    def __init__(self, folder, config):
        (folder / "aiquery.toml").write_text(config)
        self._log = folder / "serve.log"
        with self._log.open("a") as log:
            command = [sys.executable, "-m", "aiquery", "serve", "--port", "0"]
            self.process = subprocess.Popen(
                command, cwd=folder, stdout=subprocess.PIPE, stderr=log, text=True
            )

    @property
    def log(self):
        return self._log.read_text()

    def stop(self):
        self.process.terminate()
        return self.process.wait(30)

    def __enter__(self):
        first_line = self.process.stdout.readline()
        assert first_line, self.log
        self.url = first_line.split()[-1]
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.wait()
        self.process.stdout.close()
