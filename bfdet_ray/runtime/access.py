"""Whether a run may read and write its S3 locations, asked before any work."""

from __future__ import annotations

import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from bfdet_ray.config import Config
from bfdet_ray.config.data import BELOW_ROOT
from bfdet_ray.errors import BFDetError, one_line
from bfdet_ray.runtime import s3, storage

BAD_CREDENTIALS = {"InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken", "InvalidToken"}


def check_access(config: Config) -> None:
    data = [getattr(config.data, key) for key in BELOW_ROOT]
    check_places([*data, *config.model_sources.values(), config.train.labels], [config.output, config.stages])


def check_places(read: Iterable[str | None] = (), written: Iterable[str | None] = ()) -> None:
    """Raise for the first S3 location that cannot be used, naming the bucket and the permission."""
    places = {
        str(place): writes for part, writes in ((read, False), (written, True)) for place in part if s3.is_s3(place)
    }
    store: Any = None
    for place, writes in places.items():
        bucket, key = s3.split(place)
        with _needs("s3:ListBucket", place):
            store = store or s3.client()
            listed = store.list_objects_v2(Bucket=bucket, Prefix=key, MaxKeys=10).get("Contents", [])
        own = [each["Key"] for each in listed if each["Size"] and f"{each['Key']}/".startswith(f"{key}/".lstrip("/"))]
        if writes:
            own = [f"{key}/.access-{uuid.uuid4().hex}".lstrip("/")]
            with _needs("s3:PutObject", place):
                store.put_object(Bucket=bucket, Key=own[0], Body=b"x")
        try:
            for name in own[:1]:
                with _needs("s3:GetObject", place):
                    store.get_object(Bucket=bucket, Key=name, Range="bytes=0-0")["Body"].read()
            _try_pyarrow(f"s3://{bucket}/{own[0]}" if own else place)
        finally:
            if writes:
                with _needs("s3:DeleteObject", place):
                    store.delete_object(Bucket=bucket, Key=own[0])


def _try_pyarrow(location: str) -> None:
    """The run reads through pyarrow, whose chain of credentials is shorter than boto3's."""
    try:
        storage.info(location)
    except OSError as error:
        raise BFDetError(
            f"boto3 reaches the bucket {s3.split(location)[0]}, but pyarrow does not. If an AWS profile assumes a "
            f"role, use one that gets its keys from a credential_process: {one_line(error)}"
        ) from None


@contextmanager
def _needs(permission: str, place: str) -> Iterator[None]:
    from botocore import exceptions

    bucket = s3.split(place)[0]
    try:
        yield
    except exceptions.ClientError as error:
        # Only the code is shown: S3's message can repeat the access key.
        code = error.response.get("Error", {}).get("Code", "")
        if code == "NoSuchBucket":
            raise BFDetError(f"the bucket {bucket} does not exist") from None
        if code in BAD_CREDENTIALS:
            raise BFDetError(f"the bucket {bucket} does not accept the AWS credentials: {code}") from None
        raise BFDetError(f"the bucket {bucket} refuses {permission} for {place}: {code}") from None
    except exceptions.NoCredentialsError:
        raise BFDetError(f"the bucket {bucket} needs AWS credentials: give a role, a profile or keys") from None
    except (exceptions.BotoCoreError, ValueError) as error:
        raise BFDetError(f"cannot reach the bucket {bucket}: {one_line(error)}") from None
