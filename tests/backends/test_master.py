import ml_dtypes
import numpy as np

from alexnet_cupy.backends.master_weights import join_master, store_master


def split(master):
    top, bottom = np.empty(master.shape, ml_dtypes.bfloat16), np.empty(master.shape, np.int16)
    store_master(master, top, bottom)
    return top, bottom


def test_the_halves_lose_no_bit_and_the_top_one_is_the_nearest():
    bits = np.random.default_rng(0).integers(0, 2**32, 100_000, np.uint32)
    master = np.concatenate([bits.view(np.float32), np.float32([0, -0.0, np.inf, -np.inf, 3.4e38])])
    master = master[~np.isnan(master)]
    top, bottom = split(master)
    assert np.array_equal(join_master(top, bottom).view(np.uint32), master.view(np.uint32))
    is_tie = bottom == -(2**15)
    assert np.array_equal(top[~is_tie], master[~is_tie].astype(ml_dtypes.bfloat16))


def test_every_nan_reaches_the_top_half():
    nans = np.uint32([0x7FFFFFFF, 0xFFFFFFFF, 0x7FC00000, 0x7F800001]).view(np.float32)
    assert np.isnan(split(nans)[0].astype(np.float32)).all()
