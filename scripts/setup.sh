# shellcheck shell=bash
# Sourced by the other scripts, which then call `set_up GROUP...` and, if they start Spark, `need_java`.

repository=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
export SPARK_LOCAL_IP=${SPARK_LOCAL_IP:-127.0.0.1}

fail() {
    printf '%s\n' "$@" >&2
    exit 1
}

# Installs the package and the named dependency groups of pyproject.toml in .venv, and puts that first on PATH.
set_up() {
    cd "$repository" || exit 1
    [[ -x .venv/bin/python && -x .venv/bin/pip ]] || create_environment
    export VIRTUAL_ENV=$repository/.venv PATH=$repository/.venv/bin:$PATH

    # The stamp has a line for each group that was installed with these extras from this pyproject.toml.
    local stamp=.venv/installed-groups extras state group arguments=() is_current=true
    extras=spark$(cuda_extra)
    state="$extras $(cksum <pyproject.toml) $repository"
    for group in package "$@"; do
        grep -qsxF "$group $state" "$stamp" || is_current=false
    done
    if $is_current; then
        return
    fi

    for group in "$@"; do
        arguments+=(--group "$group")
    done
    echo "Installing spark-gbdt[$extras] in .venv. The first time takes a few minutes." >&2
    { python -m pip install --quiet 'pip>=25.1' &&
        python -m pip install --quiet --editable ".[$extras]" ${arguments[@]+"${arguments[@]}"}; } ||
        fail "pip could not install the dependencies. Its output is above."
    grep -qsxF "package $state" "$stamp" || : >"$stamp"
    for group in package "$@"; do
        echo "$group $state"
    done >>"$stamp"
}

create_environment() {
    local python
    for python in python3 python3.13 python3.12 python3.11 ""; do
        [[ $python ]] || fail "Python 3.11 or newer is needed, and PATH has none."
        "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && break
    done
    if ! "$python" -c 'import ensurepip' 2>/dev/null; then
        update_apt
        install_with_apt "$python-venv" ||
            fail "$python lacks its venv module. On Debian or Ubuntu, run:" \
                "  sudo apt-get update && sudo apt-get install $python-venv"
    fi
    "$python" -m venv .venv || fail "$python could not create $repository/.venv."
}

# Prints ",cuda12" or ",cuda13" to suit the driver, or nothing without a GPU.
cuda_extra() {
    [[ $(nvidia-smi --list-gpus 2>/dev/null) == GPU* ]] || return 0
    local pattern='CUDA[A-Za-z ]* Version *: *([0-9]+)' version=0
    if [[ $(nvidia-smi) =~ $pattern ]]; then
        version=${BASH_REMATCH[1]}
    fi
    if ((version >= 13)); then
        echo ,cuda13
    elif ((version == 12)); then
        echo ,cuda12
    else
        echo "nvidia-smi shows no driver for CUDA 12 or newer, so the GPU will not be used." >&2
    fi
}

# Makes sure that the Java which Spark will start is version 17 or newer.
need_java() {
    has_java && return
    [[ -z ${JAVA_HOME:-} ]] || fail "Spark needs Java 17 or newer, and JAVA_HOME ($JAVA_HOME) has none. Change or unset it."
    local package=openjdk-17-jre-headless
    update_apt
    # Debian 12 has only Java 17, and Debian 13 starts at 21.
    if [[ $(apt-cache policy openjdk-21-jre-headless 2>/dev/null) == *"Candidate: "[0-9]* ]]; then
        package=openjdk-21-jre-headless
    fi
    install_with_apt "$package" ||
        fail "Spark needs Java 17 or newer. On Debian or Ubuntu, run:" \
            "  sudo apt-get update && sudo apt-get install $package"
    hash -r
    has_java || fail "$package is installed, but an older Java comes first on PATH. Set JAVA_HOME to the new one."
}

# Makes sure that there is a Java compiler, which only changes to the jar and some tests need.
need_javac() {
    need_java
    command -v javac >/dev/null && return
    local package
    package=openjdk-$(java_release)-jdk-headless
    update_apt
    install_with_apt "$package" ||
        fail "The checks need javac. On Debian or Ubuntu, run:" "  sudo apt-get update && sudo apt-get install $package"
}

has_java() {
    (($(java_release) >= 17))
}

# Prints 0 if there is none.
java_release() {
    local pattern='version "([0-9]+)'
    [[ $("${JAVA_HOME:+$JAVA_HOME/bin/}java" -version 2>&1) =~ $pattern ]] && echo "${BASH_REMATCH[1]}" || echo 0
}

can_use_apt() {
    command -v apt-get >/dev/null && as_root true 2>/dev/null
}

update_apt() {
    if can_use_apt; then
        as_root apt-get update -qq >&2 || true # one broken source need not stop the install
    fi
}

install_with_apt() {
    can_use_apt || return 1
    echo "Installing $1 with apt-get." >&2
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends "$1" >&2
}

as_root() {
    if ((EUID == 0)); then "$@"; else sudo --non-interactive "$@"; fi
}
