"""Files under an S3 prefix. Credentials and the endpoint are boto3's usual ones on each machine."""

import errno
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from io import BufferedIOBase
from pathlib import Path
from typing import Any

import boto3
import botocore.session
from boto3.exceptions import Boto3Error
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError

from fsray.errors import InputError
from fsray.host.secrets import redact
from fsray.store.disk import replacing
from fsray.store.files import Entry, Files, R, T

_REQUESTS_AT_ONCE = 16
_TRIES_IN_A_CONFLICT = 8
_SMALL_BYTES = 2**23  # below this, one request beats setting up a transfer in parts


class S3Files(Files):
    def __init__(self, location: str) -> None:
        self.location = location.rstrip("/")
        self._bucket, _, prefix = self.location.removeprefix("s3://").partition("/")
        if not re.fullmatch(r"[\w.-]+", self._bucket) or re.search(r"[?@]", prefix):
            raise InputError(
                f"{redact(location)} is not of the form s3://BUCKET/PREFIX. Credentials belong in "
                "~/.aws or the AWS_ variables, and another server's address in AWS_ENDPOINT_URL."
            )
        self._prefix = f"{prefix}/" if prefix else ""
        with self._plain_errors():
            self._client = _new_client()

    @contextmanager
    def open(self, name: str) -> Iterator[BufferedIOBase]:
        with (
            self._plain_errors(name),
            closing(self._client.get_object(**self._at(name))["Body"]) as body,
        ):
            yield body

    def write(self, name: str, content: bytes) -> None:
        with self._plain_errors(name):
            self._client.put_object(**self._at(name), Body=content)

    def create(self, name: str, content: bytes) -> bool:
        with self._plain_errors(name):
            for tries in range(_TRIES_IN_A_CONFLICT):
                try:
                    self._client.put_object(**self._at(name), Body=content, IfNoneMatch="*")
                    return True
                except ClientError as error:
                    if _code(error) == "PreconditionFailed":
                        return False
                    if _code(error) != "ConditionalRequestConflict":
                        raise
                time.sleep(0.1 * 2**tries)  # the rival's write has not ended
        raise OSError(errno.EBUSY, "Other writers hold it", f"{self.location}/{name}")

    def upload(self, name: str, source: Path) -> None:
        if source.stat().st_size < _SMALL_BYTES:
            return self.write(name, source.read_bytes())
        with self._plain_errors(name):
            self._client.upload_file(str(source), **self._at(name))
        return None

    def download(self, name: str, target: Path) -> None:
        with self._plain_errors(name), replacing(target) as draft:
            answer = self._client.get_object(**self._at(name))
            with closing(answer["Body"]) as body:
                if answer["ContentLength"] < _SMALL_BYTES:
                    draft.write_bytes(body.read())
                    return
            with draft.open("wb") as file:
                self._client.download_fileobj(**self._at(name), Fileobj=file)

    def delete(self, name: str) -> None:
        with self._plain_errors(name):
            self._client.delete_object(**self._at(name))

    def list(self, folder: str) -> Iterator[Entry]:
        return self.starting_with(f"{folder}/" if folder else "")

    def starting_with(self, start: str) -> Iterator[Entry]:
        pages = self._client.get_paginator("list_objects_v2")
        with self._plain_errors(start):
            for page in pages.paginate(Bucket=self._bucket, Prefix=self._prefix + start):
                for each in page.get("Contents", ()):
                    if not each["Key"].endswith("/"):  # how a console marks an empty folder
                        name = each["Key"].removeprefix(self._prefix)
                        yield Entry(name, each["Size"], each["ETag"])

    def map(self, function: Callable[[T], R], items: Iterable[T]) -> Iterable[R]:
        threads = ThreadPoolExecutor(_REQUESTS_AT_ONCE)
        try:
            yield from threads.map(function, items)
        finally:
            threads.shutdown(cancel_futures=True)

    def _at(self, name: str) -> dict[str, str]:
        return {"Bucket": self._bucket, "Key": self._prefix + name}

    @contextmanager
    def _plain_errors(self, name: str = "") -> Iterator[None]:
        where = f"{self.location}/{name}"
        try:
            yield
        except NoCredentialsError:
            advice = (
                "There are no AWS credentials. Put them in ~/.aws or the AWS_ variables, or set "
                "AWS_EC2_METADATA_DISABLED=false to use the role of this EC2 machine"
            )
            raise OSError(errno.EACCES, advice, where) from None
        except (Boto3Error, BotoCoreError, ClientError) as error:
            is_absent = isinstance(error, ClientError) and _code(error) in ("NoSuchKey", "404")
            number = errno.ENOENT if is_absent else errno.EIO
            raise OSError(number, redact(str(error)).rstrip("."), where) from None


def _new_client() -> Any:
    session = botocore.session.get_session()
    # Left alone, boto3 asks a cloud's metadata address for a role wherever it runs.
    if os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() != "false":
        session.get_component("credential_provider").remove("iam-role")
    # The retries outlast an outage of half a minute or so.
    attempts = int(os.environ.get("AWS_MAX_ATTEMPTS") or 8)
    config = Config(
        connect_timeout=10,
        max_pool_connections=2 * _REQUESTS_AT_ONCE,
        retries={"mode": "standard", "total_max_attempts": attempts},
    )
    return boto3.Session(botocore_session=session).client("s3", config=config)


def _code(error: ClientError) -> str:
    return str(error.response.get("Error", {}).get("Code"))
