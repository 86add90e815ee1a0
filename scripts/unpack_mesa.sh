#!/usr/bin/env bash
# Unpacks Mesa's AMD and Intel compilers, and the shims that run them with no card, into a folder for VKLAB_MESA_DIR.
# They are Debian 13's backports, with every library that they need. Nothing is installed. See docs/cards.md.
set -euo pipefail
mkdir -p "${1:?usage: unpack_mesa.sh FOLDER}"
root=$(realpath "$1") work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

release=$(. /etc/os-release && echo "$VERSION_CODENAME")
mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' "Codename: $release" | sed -n 1p)
origin="[signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] ${mirror:?this needs Debian, after apt-get update}"
printf '%s\n' "deb $origin trixie main" {deb,deb-src}" $origin trixie-backports main" >sources.list
mkdir -p lists/partial archives/partial
touch status
apt() {
  apt-get -qq -o Dir::State::Lists="$work/lists" -o Dir::State::Status="$work/status" -o Dir::Cache="$work" \
    -o Dir::Etc::SourceList="$work/sources.list" -o Dir::Etc::SourceParts=- -o APT::Sandbox::User="$(id -un)" \
    -o Debug::NoLocking=true "$@"
}
apt update
apt -t trixie-backports install --download-only --no-install-recommends \
  mesa-vulkan-drivers mesa-drm-shim libdrm-dev python3-mako
for package in archives/{lib,mesa,python3-ma,zlib}*.deb; do dpkg-deb --extract "$package" "$root"; done

# Debian does not build Intel's shim. It needs only Mesa's table of devices and a few utilities.
apt -t trixie-backports source --download-only --tar-only mesa
tar -xf mesa_*.orig.tar.?z --strip-components=1 --wildcards '*/include' '*/src/'{c11,compiler,drm-shim,intel,util}
(
  export PYTHONPATH=$root/usr/lib/python3/dist-packages
  cd src/intel/dev
  python3 gen_wa_helpers.py mesa_defs.json intel_wa.{h,c}
  python3 intel_device_info_gen_h.py intel_device_info_gen.h
  python3 intel_device_info_serialize_gen_c.py intel_serialize.c
)
cp -r "$root"/usr/include/{xf86drm.h,libdrm/*} include
libraries=$(dirname "$root"/usr/lib/*/libvulkan_intel.so)
gcc -O1 -w -shared -fPIC -fvisibility=hidden -ffunction-sections -fdata-sections -Wl,--gc-sections,--no-undefined \
  -D_GNU_SOURCE -DHAVE_{PTHREAD,STRUCT_TIMESPEC,ENDIAN_H,LINUX_FUTEX_H,MEMFD_CREATE,PROGRAM_INVOCATION_NAME} \
  -DHAVE_{SYSCONF,SECURE_GETENV,FUNC_ATTRIBUTE_VISIBILITY} -I{include,src,src/util,src/intel,src/intel/dev} \
  src/intel/tools/intel_noop_drm_shim.c src/drm-shim/*.c src/c11/impl/threads_posix.c \
  src/intel/dev/{i915/*,intel_{debug,device_info,serialize,wa}}.c src/util/u_{call_once,debug,process}.c \
  src/util/{anon_file,futex,hash_table,log,os_file,os_misc,parson,ralloc,set,simple_mtx,vma}.c \
  "$libraries/libdrm.so.2" -Wl,--allow-shlib-undefined -o "$libraries/libintel_noop_drm_shim.so"
echo "export VKLAB_MESA_DIR=$root"
