"""Granting and revoking. A grant commits a new roster and nothing else, and a revocation is a rotation."""

import os
import time
from contextlib import suppress

from veilsearch.client.crypto.keys import Key
from veilsearch.client.engines.base import Capability, Engine
from veilsearch.client.errors import AlreadyExists, NotFound
from veilsearch.client.results import Member
from veilsearch.client.store.heads import HeadChanged, contended
from veilsearch.client.store.rosters import Grant
from veilsearch.client.store.snapshot import Progress, no_progress
from veilsearch.client.store.view import Transaction
from veilsearch.client.transport.meter import Meter
from veilsearch.v1.limits import LEASE_BYTES


def grant(engine: Engine, name: str, *, write: bool, payloads: bool) -> Key:
    slot, meter, lease = engine.slot, Meter(), os.urandom(LEASE_BYTES)
    _check_allowed(engine, "grant access")
    engine.before_sharing()  # which also brings the newest head
    key = slot.key.new_member(slot.name, write=write)
    assert key.member
    new = Grant(name, write, payloads, key.member, key.exchange)
    give_up = time.monotonic() + slot.driver.timeout_s
    while time.monotonic() < give_up:
        head = engine.head_to_follow(meter)
        grants = head.epoch.grants(slot.key)
        if any(each.name == name for each in grants):
            raise AlreadyExists(
                f"{name!r} is already a member; revoke that key first, or choose another name"
            )
        transaction = Transaction(slot, head, engine.metric, meter, lease, no_progress)
        transaction.set_roster(head, [*grants, new])
        with suppress(HeadChanged):
            transaction.commit(retries=True)
            return key
    raise contended()


def revoke(engine: Engine, name: str, progress: Progress) -> None:
    _check_allowed(engine, "revoke a member")
    if not (key := {each.name: each.key for each in _grants(engine)}.get(name)):
        raise NotFound(f"the collection has no member {name!r}; `members` lists those that it has")
    engine.rebuild(progress, rekey=True, without=key)


def members(engine: Engine) -> list[Member]:
    engine.slot.key.require_owner("read the members' names")
    grants = sorted(_grants(engine), key=lambda each: each.name)
    return [Member(each.name, each.write, each.payloads) for each in grants]


def _check_allowed(engine: Engine, action: str) -> None:
    engine.slot.key.require_owner(action)
    engine.require(Capability.MEMBERS)


def _grants(engine: Engine) -> list[Grant]:
    return engine.head(Meter(), refresh=True).epoch.grants(engine.slot.key)
