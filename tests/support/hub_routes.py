"""The Hub's protocol, as far as huggingface_hub needs it. A route's name is its method's."""

import base64
import fnmatch
import json
import math
import re
import time
from urllib.parse import parse_qs, unquote

from support.hub_state import Large, Refusal, StoredRepo, describe, git_id
from support.hub_xet import Cas

TOKEN, READ_ONLY_TOKEN = "hf_loopbackWriteToken", "hf_loopbackReadToken"
XET_TOKEN = "loopbackXetToken"
LARGE_BYTES = 100_000
_PAGE = 50

_NAME = r"(?P<name>[^/]+/[^/]+?)"
_API = rf"/api/(?P<kind>model|dataset)s/{_NAME}"
_WEB = rf"/(?:(?P<kind>dataset)s/)?{_NAME}"
_REVISION = r"(?P<revision>[^/]+)"
ROUTES = {
    "create": ("POST", "/api/repos/create"),
    "whoami": ("GET", "/api/whoami-v2"),
    "validate": ("POST", "/api/validate-yaml"),
    "put": ("PUT", rf"/blobs/(?P<kind>\w+)/{_NAME}/(?P<sha256>\w+)"),
    "info": ("GET", rf"{_API}(?:/revision/{_REVISION})?"),
    "preupload": ("POST", rf"{_API}/preupload/{_REVISION}"),
    "commit": ("POST", rf"{_API}/commit/{_REVISION}"),
    "paths_info": ("POST", rf"{_API}/paths-info/{_REVISION}"),
    "tree": ("GET", rf"{_API}/tree/{_REVISION}(?:/(?P<folder>.*))?"),
    "refs": ("GET", rf"{_API}/refs"),
    "branch": ("POST", rf"{_API}/branch/{_REVISION}"),
    "squash": ("POST", rf"{_API}/super-squash/{_REVISION}"),
    "lfs_files": ("GET", rf"{_API}/lfs-files"),
    "purge": ("POST", rf"{_API}/lfs-files/batch"),
    "xet_token": ("GET", rf"{_API}/xet-write-token/{_REVISION}"),
    "xorb": ("POST", r"/v1/xorbs/default/(?P<xorb>\w+)"),
    "shard": ("POST", r"/v1/shards"),
    "batch": ("POST", rf"{_WEB}\.git/info/lfs/objects/batch"),
    "resolve": ("GET HEAD", rf"{_WEB}/resolve/{_REVISION}/(?P<path>.+)"),
}
_WRITES = ("create", "batch", "commit", "branch", "squash", "purge", "xet_token")


def match(method, path):
    for route, (methods, pattern) in ROUTES.items():
        if method in methods and (found := re.fullmatch(pattern, path)):
            return route, {name: unquote(value) for name, value in found.groupdict().items() if value}
    return "unknown", {}


class Routes:
    """Each returns JSON or bytes, and may add to `request.reply_headers`."""

    def __init__(self, url):
        self.url, self.repos, self.quota = url, {}, float("inf")
        self.commits_per_hour, self.commit_times, self.now = float("inf"), [], time.time
        self.cas = Cas()

    def answer(self, request):
        arguments = dict(request.arguments)
        if request.route == "unknown":
            raise Refusal(404, "No such route")
        if request.token not in (None, TOKEN, READ_ONLY_TOKEN, XET_TOKEN):
            raise Refusal(401, "Invalid credentials in Authorization header")
        if request.route in _WRITES and request.token != TOKEN:
            raise Refusal(403 if request.token else 401, "You don't have the rights to write here")
        if "name" in arguments:
            repo = arguments["repo"] = self.repos.get((arguments.pop("kind", "model"), arguments.pop("name")))
            if repo is None or (repo.private and request.token is None and request.route != "put"):
                raise Refusal(404 if request.token else 401, "Repository not found", "RepoNotFound")
        return getattr(self, request.route)(request, **arguments)

    def create(self, request):
        asked = json.loads(request.body)
        kind, name = asked.get("type", "model"), f"{asked['organization']}/{asked['name']}"
        if (kind, name) in self.repos:
            request.status = 409
        else:
            self.repos[kind, name] = StoredRepo(asked.get("visibility") == "private" or asked.get("private", False))
        return {"url": f"{self.url}/{'datasets/' * (kind == 'dataset')}{name}"}

    def whoami(self, request):
        if request.token is None:
            raise Refusal(401, "Invalid credentials in Authorization header")
        return {"name": "owner", "type": "user", "orgs": []}

    def validate(self, request):
        return {}

    def info(self, request, repo, revision="main"):
        info = {"id": request.arguments["name"], "sha": repo.resolve(revision), "private": repo.private}
        if "expand" in request.query:
            return info
        return info | {"siblings": [{"rfilename": path} for path in repo.tree(revision)]}

    def preupload(self, request, repo, revision):
        tree = repo.tree(revision)

        def verdict(file):
            is_large = file["path"].endswith(".safetensors") or file["size"] > LARGE_BYTES
            present, patterns = tree.get(file["path"]), tree.get(".gitignore", b"").decode().split()
            return {
                "path": file["path"],
                "uploadMode": "lfs" if is_large else "regular",
                "shouldIgnore": any(fnmatch.fnmatch(file["path"], pattern) for pattern in patterns),
                "oid": None if present is None else getattr(present, "sha256", None) or git_id(present),
            }

        return {"files": [verdict(file) for file in json.loads(request.body)["files"]]}

    def batch(self, request, repo):
        objects = json.loads(request.body)["objects"]
        new = {each["oid"]: each["size"] for each in objects if each["oid"] not in repo.blobs}
        self._require_room(sum(new.values()))
        home = f"{self.url}/blobs/{request.arguments.get('kind', 'model')}/{request.arguments['name']}"
        for each in objects:
            if each["oid"] in new:
                each["actions"] = {"upload": {"href": f"{home}/{each['oid']}"}}
        return {"objects": objects}

    def put(self, request, repo, sha256):
        """Whether the real Hub checks the declared hash is not known, so this one does not."""
        repo.blobs[sha256] = request.body
        return {}

    def xet_token(self, request, repo, revision):
        self._require_room(1)
        grant = {"casUrl": self.url, "accessToken": XET_TOKEN, "exp": int(time.time()) + 3600}
        names = ("X-Xet-Cas-Url", "X-Xet-Access-Token", "X-Xet-Token-Expiration")
        request.reply_headers |= dict(zip(names, grant.values(), strict=True))
        return grant

    def xorb(self, request, xorb):
        self.cas.add_xorb(xorb, request.body)
        return {"was_inserted": True}

    def shard(self, request):
        self.cas.add_shard(request.body)
        return {"result": 1}

    def commit(self, request, repo, revision):
        self._count_commit()
        header, *lines = (json.loads(line) for line in request.body.splitlines())
        if header["value"].get("parentCommit") not in (None, repo.resolve(revision)):
            raise Refusal(412, "A commit has happened since. Please refresh and try again.")
        tree = dict(repo.tree(revision))
        for line in lines:
            if (oid := line["value"].get("oid")) in self.cas.files:
                repo.blobs.setdefault(oid, self.cas.files[oid])
            _apply(repo, tree, line["key"], line["value"])
        sha = repo.advance(revision, tree, header["value"]["summary"])
        prefix = "datasets/" * (request.arguments["kind"] == "dataset")
        return {"commitOid": sha, "commitUrl": f"{self.url}/{prefix}{request.arguments['name']}/commit/{sha}"}

    def paths_info(self, request, repo, revision):
        tree, paths = repo.tree(revision), parse_qs(request.body.decode()).get("paths", [])
        folders = [path for path in paths if any(each.startswith(f"{path}/") for each in tree)]
        return [describe(path, tree[path]) for path in paths if path in tree] + [_folder(path) for path in folders]

    def tree(self, request, repo, revision, folder=""):
        prefix, recursive = f"{folder}/".lstrip("/"), request.query.get("recursive", "").lower() == "true"
        entries = {}
        for path, content in sorted(each for each in repo.tree(revision).items() if each[0].startswith(prefix)):
            first, slash, _ = path.removeprefix(prefix).partition("/")
            if slash:
                entries[prefix + first] = _folder(prefix + first)
            if recursive or not slash:
                entries[path] = describe(path, content)
        if folder and not entries:
            raise Refusal(404, f"{folder} does not exist", "EntryNotFound")
        return self._page(request, list(entries.values()))

    def refs(self, request, repo):
        branches = [{"name": name, "ref": f"refs/heads/{name}", "targetCommit": sha} for name, sha in repo.refs.items()]
        return {"branches": branches, "converts": [], "tags": [], "pullRequests": []}

    def branch(self, request, repo, revision):
        if revision in repo.refs:
            raise Refusal(409, "Reference already exists")
        repo.refs[revision] = repo.resolve(json.loads(request.body).get("startingPoint", "main"))
        return {}

    def squash(self, request, repo, revision):
        self._count_commit()
        repo.advance(revision, repo.tree(revision), "Squash")
        return {}

    def lfs_files(self, request, repo):
        listed = [
            {"fileOid": sha256, "oid": git_id(Large(sha256, len(blob))), "filename": "any", "size": len(blob)}
            for sha256, blob in repo.blobs.items()
        ]
        return self._page(request, [each | {"pushedAt": "2026-01-01T00:00:00.000Z"} for each in listed])

    def purge(self, request, repo):
        deletions = json.loads(request.body)["deletions"]
        repo.purge(deletions["sha"], deletions["rewriteHistory"])
        return {}

    def resolve(self, request, repo, revision, path):
        request.reply_headers["X-Repo-Commit"] = repo.resolve(revision)
        content = repo.tree(revision).get(path)
        if content is None:
            raise Refusal(404, "Entry not found", "EntryNotFound")
        if isinstance(content, Large) and content.sha256 not in repo.blobs:
            raise Refusal(404, "No such key")
        if isinstance(content, Large):
            self._require_room(0)
        request.reply_headers["ETag"] = f'"{getattr(content, "sha256", None) or git_id(content)}"'
        whole = repo.read(path, revision)
        if asked := re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("Range", "")):
            start, stop = int(asked[1]), min(len(whole), int(asked[2] or len(whole)) + 1)
            request.status, request.reply_headers["Content-Range"] = 206, f"bytes {start}-{stop - 1}/{len(whole)}"
            return whole[start:stop]
        return whole

    def _require_room(self, n_bytes):
        if sum(each.stored_bytes for each in self.repos.values()) + n_bytes > self.quota:
            raise Refusal(403, "Private repository storage limit reached, please upgrade your plan")

    def _count_commit(self):
        """The refusal is worded as users quote it, and has no header."""
        recent = [each for each in self.commit_times if self.now() - each < 3600]
        if len(recent) >= self.commits_per_hour:
            minutes = math.ceil((recent[0] + 3600 - self.now()) / 60)
            raise Refusal(
                429,
                f"You have exceeded the rate limit for repository commits ({self.commits_per_hour} per hour). "
                f"You can retry this action in {'about 1 hour' if minutes >= 45 else f'{minutes} minutes'}.",
            )
        self.commit_times.append(self.now())

    def _page(self, request, entries):
        start = int(request.query.get("cursor", 0))
        if start + _PAGE < len(entries):
            query = f"recursive={request.query.get('recursive', '')}&cursor={start + _PAGE}"
            request.reply_headers["Link"] = f'<{self.url}{request.path}?{query}>; rel="next"'
        return entries[start : start + _PAGE]


def _folder(path):
    return {"type": "directory", "path": path, "oid": "0" * 40, "size": 0}


def _apply(repo, tree, operation, value):
    path = value["path"]
    if operation == "file":
        tree[path] = base64.b64decode(value["content"])
    elif operation == "lfsFile":
        if value["oid"] not in repo.blobs:
            raise Refusal(400, f"{path} points to a file that was not uploaded")
        tree[path] = Large(value["oid"], value["size"])
    else:
        inside = f"{path.rstrip('/')}/"
        doomed = [each for each in tree if (each == path if operation == "deletedFile" else each.startswith(inside))]
        if not doomed:
            raise Refusal(404, "A file with this name doesn't exist", "EntryNotFound")
        for each in doomed:
            del tree[each]
