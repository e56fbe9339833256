"""SQLAlchemy models of the dbscan_db schema. A test checks that the migrations produce the same tables."""

from datetime import datetime
from typing import Any

from sqlalchemy import BigInteger, Double, ForeignKey, Identity, Integer, MetaData, Text, false, func
from sqlalchemy.dialects.postgresql import ARRAY, JSONB, TIMESTAMP
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column


class Base(DeclarativeBase):
    """The declarative base, which maps Python types to PostgreSQL types."""

    metadata = MetaData(schema="dbscan_db")
    type_annotation_map = {  # noqa: RUF012
        int: BigInteger,
        float: Double,
        str: Text,
        datetime: TIMESTAMP(timezone=True),
        dict[str, Any]: JSONB,
        list[int]: ARRAY(BigInteger),
    }


class JobModel(Base):
    """A saved job's definition and schedule."""

    __tablename__ = "jobs"

    id: Mapped[int] = mapped_column(Integer, Identity(), primary_key=True)
    name: Mapped[str] = mapped_column(unique=True)
    source: Mapped[str]
    output: Mapped[str] = mapped_column(unique=True)
    options: Mapped[dict[str, Any]]
    every: Mapped[str | None]
    cron: Mapped[str | None]
    timezone: Mapped[str | None]
    incremental: Mapped[bool]
    paused: Mapped[bool] = mapped_column(server_default=false())
    next_run_at: Mapped[datetime | None]
    settings: Mapped[dict[str, Any] | None]
    geom: Mapped[str | None]
    outputs: Mapped[list[dict[str, Any]] | None] = mapped_column(JSONB)


class RunModel(Base):
    """One run in a job's history."""

    __tablename__ = "runs"

    job: Mapped[str] = mapped_column(ForeignKey(JobModel.name, ondelete="CASCADE"), primary_key=True)
    number: Mapped[int] = mapped_column(primary_key=True)
    cause: Mapped[str]
    options: Mapped[dict[str, Any]]
    pid: Mapped[int] = mapped_column(Integer)
    started_at: Mapped[datetime]
    finished_at: Mapped[datetime | None]
    outcome: Mapped[str]
    error: Mapped[str | None]
    strategy: Mapped[str | None]
    why_full: Mapped[str | None]
    rows: Mapped[int | None]
    clusters: Mapped[int | None]
    core: Mapped[int | None]
    border: Mapped[int | None]
    noise: Mapped[int | None]
    skipped: Mapped[int | None]
    written: Mapped[int | None]
    seconds: Mapped[float | None]
    timings: Mapped[dict[str, Any] | None]
    born: Mapped[list[int] | None]
    merged: Mapped[dict[str, Any] | None]
    split: Mapped[dict[str, Any] | None]
    gone: Mapped[list[int] | None]


class RequestModel(Base):
    """A pending request, one per transaction that called request_run. A foreign key would lock the job's row."""

    __tablename__ = "requests"

    job_id: Mapped[int] = mapped_column(Integer, primary_key=True)
    xid: Mapped[int] = mapped_column(primary_key=True)
    requested_at: Mapped[datetime] = mapped_column(server_default=func.now())


class BaselineModel(Base):
    """An incremental job's last full run. The row exists only while the job's state matches its labels."""

    __tablename__ = "baselines"

    job_id: Mapped[int] = mapped_column(
        Integer, ForeignKey(JobModel.id, ondelete="CASCADE"), primary_key=True
    )
    made_at: Mapped[datetime]
    facts: Mapped[dict[str, Any]]
    roles: Mapped[list[int]]
    clusters: Mapped[int]
    distance: Mapped[str]
