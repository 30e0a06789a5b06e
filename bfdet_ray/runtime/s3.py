"""S3 and compatible stores. Credentials, the endpoint and the region come from AWS's standard chain."""

from __future__ import annotations

import os
from functools import lru_cache
from typing import Any

from pyarrow import fs

ENDPOINT, REGION = "AWS_ENDPOINT_URL_S3", "AWS_REGION"
# The waits double from 50 ms, so these outlast about a minute and a half without the store.
ATTEMPTS = 12
# pyarrow moves a file with CopyObject, which takes 5 GB at most, and gives up on one that is silent for a minute.
LARGEST_COPY = 10**9

Settings = tuple[tuple[str, str], ...]


def is_s3(location: str | None) -> bool:
    return bool(location and location.startswith("s3://"))


def split(location: str) -> tuple[str, str]:
    """The bucket and the key."""
    bucket, _, key = location.removeprefix("s3://").partition("/")
    return bucket, key


def is_outage(error: BaseException) -> bool:
    """pyarrow raises a plain OSError, whether the store or the file is at fault."""
    return isinstance(error, OSError) and not isinstance(error, FileNotFoundError) and "AWS Error" in str(error)


def environment() -> dict[str, str]:
    """The endpoint and the region, wherever they were set, as variables that another node can take."""
    return _environment(_settings())


def filesystem(bucket: str) -> fs.S3FileSystem:
    return _filesystem(bucket, _settings())


def client(attempts: int = 3) -> Any:
    """For what pyarrow cannot do: naming a missing permission, and conditional writes."""
    import boto3
    from botocore.config import Config

    config = Config(connect_timeout=5, read_timeout=30, retries={"mode": "standard", "total_max_attempts": attempts})
    return boto3.Session().client("s3", region_name=environment().get(REGION), config=config)


def move_large(source: str, target: str) -> None:
    (bucket, key), store = split(source), client(ATTEMPTS)
    # Through this machine, as a copy in parts checks ETags that not every compatible store keeps.
    store.upload_fileobj(store.get_object(Bucket=bucket, Key=key)["Body"], *split(target))
    store.delete_object(Bucket=bucket, Key=key)


def _settings() -> Settings:
    return tuple((name, os.environ[name]) for name in sorted(os.environ) if name.startswith("AWS_"))


@lru_cache(4)
def _environment(_: Settings) -> dict[str, str]:
    from botocore.configprovider import ConfiguredEndpointProvider
    from botocore.exceptions import BotoCoreError
    from botocore.session import Session

    try:
        session = Session()
        endpoint = ConfiguredEndpointProvider(session.full_config, session.get_scoped_config(), "s3").provide()
        region = os.environ.get(REGION) or session.get_config_variable("region")
    except BotoCoreError:  # A broken profile matters only to a run on S3, whose access check names it.
        return {}
    return {name: value for name, value in ((ENDPOINT, endpoint), (REGION, region)) if value}


@lru_cache(16)
def _filesystem(bucket: str, settings: Settings) -> fs.S3FileSystem:
    found = _environment(settings)
    endpoint = found.get(ENDPOINT)
    # AWS serves a bucket only from its own region, and pyarrow follows no redirect.
    region = found.get(REGION, "us-east-1") if endpoint else fs.resolve_s3_region(bucket)
    retries = fs.AwsDefaultS3RetryStrategy(ATTEMPTS)
    return fs.S3FileSystem(
        endpoint_override=endpoint, region=region, retry_strategy=retries, connect_timeout=10, request_timeout=60
    )
