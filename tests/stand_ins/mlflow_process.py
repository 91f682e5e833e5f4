"""Starts `mlflow_apps.py`."""

import json
import os
import subprocess
import sys
import urllib.request
from pathlib import Path

# MLflow then keeps traces in memory, as on Model Serving, and needs no tracking store.
_AS_MODEL_SERVING = {"IS_IN_DB_MODEL_SERVING_ENV": "true", "ENABLE_MLFLOW_TRACING": "true"}


class MlflowServers:
    def __init__(self, folder):
        self._folder = folder

    def __enter__(self):
        log = self._folder / "mlflow.log"
        with log.open("w") as errors:
            self._process = subprocess.Popen(
                [sys.executable, Path(__file__).with_name("mlflow_apps.py")],
                cwd=self._folder,
                env=os.environ | _AS_MODEL_SERVING | {"PYTHONSAFEPATH": "1"},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
            )
        self.url = self._process.stdout.readline().strip()
        assert self.url.startswith("http://"), log.read_text()
        return self

    def __exit__(self, *exception):
        self._process.communicate()

    def endpoint(self, name, protocol, **options):
        path = name if name == "app" else f"{name}/invocations"
        return {"url": f"{self.url}/{path}", "protocol": protocol, **options}

    def take_bodies(self):
        """What has been posted since the last time."""
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            f"{self.url}/received"
        ) as reply:
            return [request["body"] for request in json.load(reply)]
