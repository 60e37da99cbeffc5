import gc
import tracemalloc
import zipfile

from alexnet_cupy.pipelines.sources.tree import open_folder


def test_a_zips_listing_takes_little_more_than_its_names(tmp_path):
    members, methods = 5000, (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
    with zipfile.ZipFile(tmp_path / "many.zip", "w") as archive:
        for number in range(members):
            archive.writestr(f"train/n01440764/é_{number}.JPEG", str(number), methods[number % 2])
    tracemalloc.start()
    try:
        images = list(open_folder(tmp_path / "many.zip").all_images())
        gc.collect()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 450 * members
    assert [(file.name, file.read()) for file in images[-2:]] == [("é_4998.JPEG", b"4998"), ("é_4999.JPEG", b"4999")]
