"""The library inside a user's program. Each test is a process, which must also end cleanly."""

import os
import pickle
import subprocess
import sys
from textwrap import dedent

import pytest
from PIL import Image

import alexnet_cupy
from tests.commands import ROOT
from tests.nets import TINY, save_random_weights

START = """
import io, os, sys, threading, warnings
import numpy as np
from PIL import Image
import alexnet_cupy

def in_threads(*works):
    threads = [threading.Thread(target=work) for work in works]
    [thread.start() for thread in threads], [thread.join() for thread in threads]

class Photo(Image.Image):
    "It calls a function while it is being decoded."
    def __init__(self, visit):
        vars(self).update(vars(Image.new("RGB", (40, 40))), visit=visit)
    def getexif(self):
        self.visit()
        return super().getexif()

os.chdir(sys.argv[1])
model = alexnet_cupy.load("net.h5", "cpu")
"""


@pytest.fixture
def program(tmp_path):
    """Runs these lines after `START`, and returns what they print."""
    save_random_weights(tmp_path / "net.h5", TINY)
    Image.new("RGB", (40, 40), "teal").save(tmp_path / "photo.png")

    def run(lines):
        command = [sys.executable, "-X", "faulthandler", "-c", START + dedent(lines), tmp_path]
        result = subprocess.run(command, cwd=ROOT, capture_output=True, encoding="utf-8", timeout=300)
        assert (result.returncode, "Traceback" in result.stderr) == (0, False), result.stderr
        return result.stdout.split()

    return run


def test_the_programs_own_numba_code_compiles(program):
    assert program("""
        model.predict("photo.png")
        import numba
        @numba.experimental.jitclass([("count", numba.int64)])
        class Counter:
            def __init__(self):
                self.count = 3
        typed = numba.typed.List([1, 2])
        print(Counter().count, numba.vectorize(lambda x: x + 1)(1), typed[1])
        """) == ["3", "2", "2"]


def test_threads_that_overlap_hide_no_warning_but_those_of_their_own_photos(program):
    assert program("""
        model.predict("photo.png")
        shown, before = [], list(warnings.filters)
        warnings.showwarning = lambda message, *_: shown.append(str(message))
        first_is_in, second_is_in, first_is_out = (threading.Event() for _ in range(3))
        def first():
            model.predict(Photo(lambda: (first_is_in.set(), second_is_in.wait(), warnings.warn("metadata"))))
            warnings.warn("during")
            first_is_out.set()
        def second():
            first_is_in.wait()
            model.predict(Photo(lambda: (second_is_in.set(), first_is_out.wait(), warnings.warn("metadata"))))
        in_threads(first, second)
        warnings.warn("after")
        print(*shown, warnings.filters == before)
        """) == ["during", "after", "True"]


def test_threads_with_models_of_their_own_leave_the_threads_of_blas_as_they_were(program):
    assert program("""
        from threadpoolctl import threadpool_info, threadpool_limits
        models = [model, alexnet_cupy.load("net.h5", "cpu")]
        expected, counts = model.predict("photo.png"), set()
        sys.setswitchinterval(1e-5)
        for _ in range(20):
            with threadpool_limits(2):
                found = []
                in_threads(*(lambda m=m: found.extend(m.predict("photo.png") for _ in range(5)) for m in models))
                counts |= {library["num_threads"] for library in threadpool_info()}
            assert np.array_equal(found, [expected] * 10)
        print(*counts)
        """) == ["2"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="nothing forks here")
@pytest.mark.parametrize("method", ["predict(photos)", "saliency(photos)", "activations(photos, 'conv1')"])
def test_a_child_that_is_forked_during_another_threads_call_can_use_the_model(method, program):
    statuses = program(f"""
        import signal, time
        photos, is_done = [np.zeros((40, 40, 3), np.uint8)] * 8, False
        def serve():
            while not is_done:
                model.{method}
        (server := threading.Thread(target=serve)).start()
        for _ in range(15):
            time.sleep(0.013)
            if not (child := os.fork()):
                signal.alarm(100)
                os._exit(len(model.{method}))
            print(status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
            if status != 8:
                break
        is_done = True
        """)
    assert statuses == ["8"] * 15


@pytest.mark.skipif(not hasattr(os, "fork"), reason="nothing forks here")
def test_a_fork_waits_before_any_library_takes_its_locks(tiny_run):
    """The last hook to be registered runs first. Another's lock could stop the very thread that ours waits for."""
    lines = """
        import os, sys
        hooks, os.register_at_fork = [], lambda before=None, **_: before and hooks.append(before)
        import alexnet_cupy.guest, numpy as np
        model = alexnet_cupy.load(sys.argv[1], "cpu")
        model.saliency(np.zeros((40, 40, 3), np.uint8))
        print(len(hooks) > 1, hooks[-1].__qualname__)
        """
    printed = subprocess.check_output([sys.executable, "-c", dedent(lines), tiny_run], encoding="utf-8")
    assert printed.split() == ["True", "_ForkGate._close"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="nothing forks here")
def test_the_photos_may_come_from_a_thread_that_forks(program):
    assert program("""
        def photos():
            for _ in range(3):
                in_threads(lambda: os.waitpid(os.fork() or os._exit(0), 0))
                yield "photo.png"
        print(len(model.predict(photos())))
        """) == ["3"]


def test_a_program_that_keeps_the_error_of_a_bad_file_ends_cleanly(program, tmp_path):
    (tmp_path / "bad.h5").write_bytes(b"not HDF5")
    assert program("""
        import gc
        try:
            alexnet_cupy.load("bad.h5")
        except alexnet_cupy.AlexNetError as error:
            (kept := [error]).append(kept)
            print("damaged" in str(error))
        gc.freeze()  # as servers do before they fork
        """) == ["True"]


def test_an_archive_is_closed_once_its_photos_are_read(program):
    assert program("""
        import gc, psutil, shutil
        gc.disable()
        for kind in ("zip", "gztar"):
            model.predict(shutil.make_archive("photos", kind, base_dir="photo.png"))
            print(any("photos" in os.path.basename(file.path) for file in psutil.Process().open_files()))
        """) == ["False", "False"]


def test_a_model_that_is_sent_to_another_process_says_what_to_do(tiny_run):
    with pytest.raises(alexnet_cupy.AlexNetError, match="`load` in each process"):
        pickle.dumps(alexnet_cupy.load(tiny_run / "best.h5", "cpu").predict)


def test_a_library_that_pip_has_replaced_is_not_blamed_on_the_photo(program):
    """Pillow's modules then come from two releases, and `ImageCms` defers the error of its import."""
    words = program("""
        from PIL import ImageCms, _util
        profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
        Image.open("photo.png").save("photo.jpg", icc_profile=profile)
        ImageCms.core = _util.DeferredError.new(ImportError("built for another version of Pillow"))
        try:
            model.predict("photo.jpg")
        except alexnet_cupy.AlexNetError as error:
            print(error)
        """)
    assert ("restart" in words, "photo.jpg:" in words) == (True, False)
