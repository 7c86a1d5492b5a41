"""A record that `put` has taken reaches the disk exactly once, whatever happens in between."""

import errno
import gc
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import opreg
from opreg.core import C
from opreg.io.db import databases, records
from opreg.io.db.records import read_records

pytestmark = pytest.mark.usefixtures("in_a_temporary_folder")


@pytest.fixture(params=["minidb", "lmdb"])
def db_type(request):
    return request.param


def new(db_type):
    return C.create_db(db_type, "data", C.Mode.new).new_transaction()


def keys():
    return [key.decode() for key, _ in read_records("data")]


def test_a_failed_commit_keeps_its_records_for_the_next(db_type):
    transaction = new(db_type)
    transaction.put("a", "1")
    transaction.commit()
    transaction.put("b", "2")
    os.rename("data", "away")
    for _ in range(2):
        with pytest.raises(opreg.Error, match="No such file"):
            transaction.commit()
    os.rename("away", "data")
    transaction.commit()
    assert keys() == ["a", "b"]


def test_a_commit_that_cannot_be_synced_is_taken_back(monkeypatch):
    def fail(file):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    transaction = new("minidb")
    transaction.put("a", "1")
    with monkeypatch.context() as patch, pytest.raises(opreg.Error, match="Input/output"):
        patch.setattr(os, "fsync", fail)
        transaction.commit()
    assert keys() == []
    transaction.commit()
    assert keys() == ["a"]


@pytest.mark.parametrize(("db_type", "size"), [("minidb", 2**16), ("lmdb", 512), ("lmdb", 0)])
def test_a_refused_record_costs_no_other(db_type, size):
    transaction = new(db_type)
    transaction.put("a", "1")
    with pytest.raises(opreg.Error, match="a key has from 1 to"):
        transaction.put("k" * size, "2")
    transaction.put("b", "3")
    transaction.commit()
    assert keys() == ["a", "b"]


def test_a_put_that_raises_has_not_taken_its_record(monkeypatch):
    monkeypatch.setattr(databases, "_PENDING_BYTES", 0)
    transaction = new("minidb")
    transaction.put("a", "1")
    os.rename("data", "away")
    with pytest.raises(opreg.Error):
        transaction.put("b", "2")
    os.rename("away", "data")
    transaction.put("b", "2")
    transaction.commit()
    assert keys() == ["a", "b"]


def test_ctrl_c_in_any_call_of_a_commit_loses_and_repeats_nothing(db_type):
    transaction, expected = new(db_type), []

    def interrupt(frame, event, argument):
        nonlocal countdown
        in_backend = frame.f_code.co_filename == records.BACKENDS[db_type].__file__
        if in_backend and event in ("call", "c_return") and (countdown := countdown - 1) == 0:
            raise KeyboardInterrupt

    countdown = 0
    while countdown <= 0:
        expected += [f"{len(expected):03}{letter}" for letter in "ab"]
        for key in expected[-2:]:
            transaction.put(key, "value")
        countdown = len(expected) // 2
        try:
            sys.setprofile(interrupt)
            transaction.commit()
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        transaction.commit()
        assert keys() == expected
    assert len(expected) > 10


def test_threads_may_put_and_commit_together(db_type):
    new(db_type)
    shared = C.create_db(db_type, "data", C.Mode.write)

    def work(thread):
        db = shared if thread % 2 else C.create_db(db_type, "data", C.Mode.write)
        transaction = db.new_transaction()
        for i in range(40):
            transaction.put(f"{thread}-{i}", bytes(5000))
            if i % 8 == 7:
                transaction.commit()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert sorted(keys()) == sorted(f"{thread}-{i}" for thread in range(4) for i in range(40))


def test_a_transaction_may_be_collected_during_a_commit(monkeypatch):
    db, sync = C.create_db("minidb", "data", C.Mode.new), os.fsync
    others = [db.new_transaction()]
    others[0].put("a", "1")
    monkeypatch.setattr(os, "fsync", lambda file: (others.clear(), gc.collect(), sync(file)))
    thread = threading.Thread(target=db.close, daemon=True)
    thread.start()
    thread.join(30)
    assert keys() == ["a"] and not thread.is_alive()


def test_a_forked_child_commits_only_its_own_records():
    script = """if True:
        import os, sys
        from opreg.core import C
        transaction = C.create_db("minidb", "data", C.Mode.new).new_transaction()
        transaction.put("parent", "1")
        if os.fork() == 0:
            transaction.put("child", "2")
            sys.exit()
        os.wait()
    """
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)
    assert keys() == ["child", "parent"]


def test_processes_may_start_one_database_together(db_type):
    script = f"""if True:
        import os
        from opreg.core import C
        for worker in range(4):
            if os.fork() == 0:
                for i in range(5):
                    db = C.create_db("{db_type}", "data", C.Mode.write)
                    db.new_transaction().put(f"{{worker}}{{i}}", bytes(100_000))
                os._exit(0)
        assert [os.wait()[1] for _ in range(4)] == [0] * 4
    """
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)
    assert sorted(keys()) == [f"{worker}{i}" for worker in range(4) for i in range(5)]


def test_an_lmdb_grows_under_a_cap_on_the_address_space():
    script = """if True:
        import resource, numpy, opreg.core, opreg.io
        resource.setrlimit(resource.RLIMIT_AS, (64 << 30, 64 << 30))
        opreg.io.save_weights({"w": numpy.ones(3_000_000)}, "data", "lmdb")
        C = opreg.core.C
        C.create_db("lmdb", "data", C.Mode.write).new_transaction().put("x", bytes(30 << 20))
    """
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)
    assert keys() == ["w#%0", "w#%1", "w#%2", "x"]
