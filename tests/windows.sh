#!/bin/sh
# Windows's own Python and wheels under Debian's Wine, which has Windows's rules for open files and its code pages.
#   windows.sh setup               once, as root, with micromamba on the path
#   windows.sh install             installs this working tree, from a copy whose links are text files, as Git makes them
#   windows.sh run PROGRAM ...     runs a Windows program in that copy
set -eu
cd "$(dirname "$0")/.."
home=$PWD/.cache/windows
export WINEPREFIX="$home/prefix" WINEDEBUG=-all WINEPATH="Z:$home/py;Z:$home/py/Scripts;Z:$home/py/Library/bin"
export WINEDLLOVERRIDES="ucrtbase=n,b;mscoree,mshtml=;winedbg.exe=d"  # NumPy needs Microsoft's C library
export LC_ALL=C.UTF-8  # for the names on disk; Windows's code page is then 1252
unset PYTHONUTF8 PYTHONIOENCODING PYTHONPATH PYTHONDONTWRITEBYTECODE

setup() {
    rm -rf "$home"
    apt-get update -qq
    apt-get install -y -qq --no-install-recommends wine wine64 binutils-mingw-w64-x86-64 >/dev/null
    micromamba create -y -q -p "$home/py" --platform win-64 -c conda-forge python=3.12
    python3 -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" \
        >"$home/requirements.txt"
    python3 -m pip install -q --no-compile --no-warn-conflicts --upgrade --target "$home/py/Lib/site-packages" \
        --platform win_amd64 --python-version 3.12 --only-binary=:all: -r "$home/requirements.txt" \
        colorama hypothesis pip pyarrow pytest pytest-xdist setuptools tensorboardX
    # Python does without these two, which call functions that Wine 8 lacks.
    rm "$home/py/DLLs/_wmi.pyd"
    echo "import _winapi; del _winapi.CopyFile2" >"$home/py/Lib/site-packages/wine.pth"
    # Rust's extensions take their random bytes from a library that Wine 8 lacks too.
    x86_64-w64-mingw32-as -o "$home/prng.o" <<'END'
    .globl ProcessPrng
ProcessPrng:
    test %rdx, %rdx
    jz 1f
    rdrand %eax
    mov %al, -1(%rcx,%rdx)
    dec %rdx
    jmp ProcessPrng
1:  mov $1, %eax
    ret
END
    x86_64-w64-mingw32-ld --shared -e 0 --export-all-symbols "$home/prng.o" -o "$home/py/bcryptprimitives.dll"
    wine wineboot -i
    wine winecfg -v win10
}

install() {
    rm -rf "$home/clone" "$home/index"
    GIT_INDEX_FILE=$home/index git add -A
    GIT_INDEX_FILE=$home/index git -c core.symlinks=false checkout-index -a --prefix="$home/clone/"
    run python -m pip --isolated install -q --no-index --no-deps --no-build-isolation --force-reinstall .
}

run() {
    cd "$home/clone"
    # Python does not start under Wine 8 if its streams are files, so it gets pipes.
    { : | wine "$@" 2>&1 && echo 0 >"$home/status" || echo $? >"$home/status"; } | cat
    return "$(cat "$home/status")"
}

"$@"
