"""A Kaggle on loopback, for the real `kaggle` client, that can also give a pushed script an empty machine.

The client has no setting for its address. In its LOCALHOST mode it speaks plain HTTP, and this server is made the proxy
for every scheme and host but 127.0.0.1. It forwards nothing, so no request can arrive anywhere else.
"""

import json
import os
import sys
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock
from urllib.parse import urlsplit

from support.processes import started

USER, KEY = "owner", "loopback-kaggle-key"
HOUR = 3600
_ROUTES = {
    "IntrospectToken": "introspect",
    "SaveKernel": "push",
    "GetKernelSessionStatus": "status",
    "ListKernelSessionOutput": "output",
    "GetAcceleratorQuotaStatistics": "quota",
    "GetDatasetStatus": "dataset_status",
    "GetDataset": "dataset",
    "CreateDataset": "create_dataset",
    "CreateDatasetVersion": "create_version",
    "StartBlobUpload": "start_upload",
}


class Refusal(Exception):
    pass


@dataclass
class Version:
    request: dict
    status: str = "QUEUED"
    log: str = ""


@dataclass
class Dataset:
    private: bool = True
    versions: list = field(default_factory=list)
    """Each maps a file's name to its content."""


class Kaggle:
    def __init__(self):
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.kaggle = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        self.pushes, self.datasets, self.strays = [], {}, []
        self.weekly_seconds, self.used_seconds = 30 * HOUR, 0
        self.faults = {}
        """By route: `fault(serve)` answers its next request."""
        self._uploads = []

    @contextmanager
    def in_use(self, home):
        proxies = {"http_proxy": self.url, "https_proxy": self.url, "all_proxy": self.url, "no_proxy": "127.0.0.1"}
        variables = {name: value for name, value in os.environ.items() if not name.startswith("KAGGLE_")}
        variables |= proxies | {name.upper(): value for name, value in proxies.items()}
        variables |= {"KAGGLE_API_ENVIRONMENT": "LOCALHOST", "KAGGLE_API_TOKEN": KEY}
        # No real login may be found.
        variables |= {"HOME": str(home), "KAGGLE_CONFIG_DIR": str(home)}
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            with mock.patch.dict(os.environ, variables, clear=True):
                yield self
        finally:
            self._server.shutdown()
            self._server.server_close()
        assert not self.strays

    @contextmanager
    def session(self, disk, mount="datasets/{owner}/{slug}", **variables):
        """Run the last push as Kaggle would: on an empty disk, with its datasets mounted and no login of ours."""
        version, disk = self.pushes[-1], Path(disk).absolute()
        root = disk / "kaggle"
        for folder in (root / "working", root / "input", disk / "tmp", disk / "home"):
            folder.mkdir(parents=True)
        for source in version.request.get("datasetDataSources", ()):
            owner, slug = source.split("/")
            (folder := root / "input" / mount.format(owner=owner, slug=slug)).mkdir(parents=True)
            for name, content in self.datasets[source].versions[-1].items():
                (folder / name).write_bytes(content)
        (root / "input").chmod(0o555)
        (script := root / "script.py").write_text(version.request["text"].replace('"/kaggle"', repr(str(root))))
        ours = ("HF_TOKEN", "HF_HOME", "PLIMSOLL_CACHE", "KAGGLE_API_TOKEN")
        environment = {name: value for name, value in os.environ.items() if name not in ours}
        environment |= {"KAGGLE_KERNEL_RUN_TYPE": "Batch", "HOME": f"{disk}/home", "TMPDIR": f"{disk}/tmp"}
        version.status = "RUNNING"
        with started([sys.executable, script], environment | variables, cwd=root / "working") as process:
            yield process
        version.status, version.log = "ERROR" if process.popen.returncode else "COMPLETE", process.output()

    def run_session(self, disk, **options):
        with self.session(disk, **options) as process:
            return process.finish()

    def answer(self, method, target, headers, body):
        address = urlsplit(target)
        if method == "PUT" and address.hostname is None:
            self._uploads[int(address.path.strip("/"))]["content"] = body
            return {}
        route = _ROUTES.get(address.path.rpartition("/")[2])
        if address.netloc != "localhost" or route is None:
            self.strays.append(f"{method} {target}")
            raise Refusal(502)
        if route != "introspect" and headers.get("Authorization") != f"Bearer {KEY}":
            raise Refusal(401)
        fault = self.faults.pop(route, lambda serve: serve())
        return fault(lambda: getattr(self, f"_{route}")(json.loads(body or "{}")))

    def _introspect(self, request):
        return {"active": request["token"] == KEY, "username": USER}

    def _push(self, request):
        if request.get("sessionTimeoutSeconds", 0) >= 12 * HOUR:
            return {"error": "The session timeout must be lower than the global maximum."}
        self.pushes.append(Version(request))
        unknown = [source for source in request.get("datasetDataSources", ()) if source not in self.datasets]
        return {"versionNumber": len(self._versions(request["slug"])), "invalidDatasetSources": unknown, "url": "url"}

    def _status(self, request):
        return {"status": self._version(request).status}

    def _output(self, request):
        return {"log": json.dumps([{"data": line} for line in self._version(request).log.splitlines(keepends=True)])}

    def _quota(self, request):
        gpu = {"timeUsed": f"{self.used_seconds}s", "totalTimeAllowed": f"{self.weekly_seconds}s"}
        return {"gpuQuota": gpu, "quotaRefreshTime": "2027-01-02T00:00:00Z"}

    def _dataset_status(self, request):
        self._find_dataset(request)
        return {"status": "READY"}

    def _dataset(self, request):
        return {"isPrivate": self._find_dataset(request).private}

    def _create_dataset(self, request):
        dataset = Dataset(request.get("isPrivate", False), [self._files(request)])
        self.datasets[f"{request['ownerSlug']}/{request['slug']}"] = dataset
        return {"status": "Ok"}

    def _create_version(self, request):
        dataset, body = self._find_dataset(request), request["body"]
        dataset.versions = [*([] if body.get("deleteOldVersions") else dataset.versions), self._files(body)]
        return {"status": "Ok"}

    def _start_upload(self, request):
        self._uploads.append({"name": request["name"]})
        return {"token": str(len(self._uploads) - 1), "createUrl": f"{self.url}/{len(self._uploads) - 1}"}

    def _files(self, request):
        uploads = [self._uploads[int(file["token"])] for file in request["files"]]
        return {upload["name"]: upload["content"] for upload in uploads}

    def _versions(self, kernel):
        return [each for each in self.pushes if each.request["slug"] == kernel]

    def _version(self, request):
        if not (versions := self._versions(f"{request['userName']}/{request['kernelSlug']}")):
            raise Refusal(403)
        return versions[int(request.get("versionLabel", "v0")[1:]) - 1]

    def _find_dataset(self, request):
        if (dataset := self.datasets.get(f"{request['ownerSlug']}/{request['datasetSlug']}")) is None:
            raise Refusal(403)
        return dataset


def refuse(status):
    def fault(serve):
        raise Refusal(status)

    return fault


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        try:
            status, reply = 200, self.server.kaggle.answer(self.command, self.path, self.headers, body)
        except Refusal as refusal:
            status, reply = refusal.args[0], {"error": {"code": refusal.args[0]}}
        content = json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_PUT = do_GET = do_HEAD = do_CONNECT = do_POST

    def log_message(self, *_):
        pass
