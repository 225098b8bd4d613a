"""What the loopback Hub stores: repos of commits, with large files kept apart by content, as under Git LFS."""

import hashlib
import uuid
from dataclasses import dataclass, field


class Refusal(Exception):
    def __init__(self, status, message="", code=None, headers=None):
        self.status, self.message = status, message
        self.headers = (headers or {}) | ({"X-Error-Code": code} if code else {})


@dataclass(frozen=True)
class Large:
    sha256: str
    size: int


def git_id(content):
    if isinstance(content, Large):
        content = f"oid sha256:{content.sha256}\nsize {content.size}\n".encode()
    return hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest()


@dataclass
class StoredRepo:
    private: bool = True
    commits: dict = field(default_factory=dict)
    refs: dict = field(default_factory=dict)
    blobs: dict = field(default_factory=dict)
    """By SHA-256. Only a purge removes one, so this is what counts against the quota."""
    messages: list = field(default_factory=list)

    def __post_init__(self):
        self.advance("main", {".gitattributes": b"*.safetensors filter=lfs\n"}, "Initial commit")

    def advance(self, branch, tree, message):
        sha = hashlib.sha1(uuid.uuid4().bytes).hexdigest()
        self.commits[sha], self.refs[branch] = tree, sha
        self.messages.append(message)
        return sha

    def resolve(self, revision):
        sha = self.refs.get(revision, revision)
        if sha not in self.commits:
            raise Refusal(404, f"Invalid rev id: {revision}", "RevisionNotFound")
        return sha

    def tree(self, revision="main"):
        return self.commits[self.resolve(revision)]

    def read(self, path, revision="main"):
        content = self.tree(revision)[path]
        return self.blobs[content.sha256] if isinstance(content, Large) else content

    def write(self, path, content, large=False, branch="main"):
        """A commit by somebody else. `None` deletes."""
        if large:
            sha256 = hashlib.sha256(content).hexdigest()
            self.blobs[sha256], content = content, Large(sha256, len(content))
        tree = {name: each for name, each in (self.tree(branch) | {path: content}).items() if each is not None}
        self.advance(branch, tree, "Somebody else")

    def flip_a_byte(self, path):
        content = self.tree()[path]
        if isinstance(content, Large):
            self.blobs[content.sha256] = flipped(self.blobs[content.sha256])
        else:
            self.write(path, flipped(content))

    def purge(self, hashes, rewrite_history):
        for sha256 in hashes:
            self.blobs.pop(sha256, None)
        if rewrite_history:
            heads = {branch: self.tree(branch) for branch in self.refs}
            self.commits = {}
            for branch, tree in heads.items():
                kept = {path: each for path, each in tree.items() if getattr(each, "sha256", None) not in hashes}
                self.advance(branch, kept, "Purge")

    @property
    def stored_bytes(self):
        return sum(map(len, self.blobs.values()))


def flipped(content):
    middle = len(content) // 2
    return content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]


def describe(path, content):
    entry = {"type": "file", "path": path, "oid": git_id(content)}
    if isinstance(content, Large):
        return entry | {"size": content.size, "lfs": {"oid": content.sha256, "size": content.size, "pointerSize": 130}}
    return entry | {"size": len(content)}
