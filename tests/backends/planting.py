"""Plants a fault in the kernels' text, to show that a test would find it."""


def plant(monkeypatch, right, wrong):
    """Returns a list that gains a file's name whenever the fault goes into it."""
    from alexnet_cupy.backends.cuda import launcher

    specialise, planted = launcher.specialise, []

    def spoil(file, constants):
        source = specialise(file, constants)
        if right not in source:
            return source
        planted.append(file)
        return source.replace(right, wrong)

    monkeypatch.setattr(launcher, "specialise", spoil)
    return planted
