//! Builds what Rust cannot express: the C header, the bindings to it, and the libc hooks.

#[path = "include/generate.rs"]
mod header;

use std::error::Error;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

const HOOKS: &str = "src/standin/hooks";
const CARRIER: &str = "src/bin/ferrule/library";

fn main() {
    if let Err(error) = build() {
        println!("cargo::error={error}");
    }
}

fn build() -> Result {
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let stock = stock_include_dir();
    write_header(stock.as_deref(), &out.join("include"))?;
    write_bindings(stock.as_deref(), &out)?;
    let sysroot = glibc_sysroot();
    link_hooks(&compile_hooks(sysroot.as_deref(), &out)?, &out)?;
    if let Some(sysroot) = sysroot {
        link_with_glibc(&sysroot);
    }
    carry_library(&out)
}

/// The folder that holds rdma-core's `infiniband/`, if it is not the system's.
fn stock_include_dir() -> Option<PathBuf> {
    println!("cargo::rerun-if-env-changed=IBVERBS_INCLUDE_DIR");
    let dir = PathBuf::from(env::var_os("IBVERBS_INCLUDE_DIR")?);
    (dir != Path::new("") && dir != Path::new("/usr/include")).then_some(dir)
}

/// The folder that holds another glibc to build for, in `usr/include`, `usr/lib64` and `lib64`.
fn glibc_sysroot() -> Option<String> {
    println!("cargo::rerun-if-env-changed=GLIBC_SYSROOT");
    env::var("GLIBC_SYSROOT").ok().filter(|sysroot| !sysroot.is_empty())
}

/// Unlike `RUSTFLAGS`, this compiles no dependency again.
fn link_with_glibc(sysroot: &str) {
    println!("cargo::rustc-link-arg=--sysroot={sysroot}");
    // Debian's GCC would look among the system's libraries first.
    println!("cargo::rustc-link-arg=-B{sysroot}/usr/lib64");
    println!("cargo::rustc-link-arg=-L{sysroot}/usr/lib64");
    // The compiler's libgcc_s needs a newer glibc. That of an older system does not.
    println!("cargo::rustc-link-arg=-Wl,--allow-shlib-undefined");
    // A call that this glibc lacks is then an error here, and not when the library is loaded.
    println!("cargo::rustc-cdylib-link-arg=-Wl,--no-undefined");
}

/// Fills `include` with the headers that are installed.
fn write_header(stock_dir: Option<&Path>, include: &Path) -> Result {
    let path = stock_dir.unwrap_or(Path::new("/usr/include")).join("infiniband/verbs.h");
    let name = path.display();
    println!("cargo::rerun-if-changed={name}");
    println!("cargo::rerun-if-changed=include");
    let stock = fs::read_to_string(&path).map_err(|error| {
        format!("{name}: {error}; install libibverbs-dev or set IBVERBS_INCLUDE_DIR")
    })?;
    let ours = header::generate(&stock).map_err(|error| format!("cannot use {name}: {error}"))?;

    fs::create_dir_all(include.join("infiniband"))?;
    fs::create_dir_all(include.join("ferrule"))?;
    fs::write(include.join("infiniband/verbs.h"), ours)?;
    for name in ["ferrule/faults.h", "ferrule/ultra_ethernet.h"] {
        fs::copy(Path::new("include").join(name), include.join(name))?;
    }
    Ok(())
}

/// Runs bindgen on the generated header, so that Rust sees the very layout that C does.
fn write_bindings(stock_dir: Option<&Path>, out: &Path) -> Result {
    const HEADERS: &str = "#include <ferrule/faults.h>
                           #include <infiniband/verbs.h>
                           #include <rdma/ib_user_ioctl_cmds.h>
                           #include <rdma/ib_user_verbs.h>
                           #include <rdma/rdma_user_cm.h>
                           #include <rdma/rdma_user_ioctl_cmds.h>";
    let include = out.join("include");
    let search_path = [Some(include.as_path()), stock_dir].into_iter().flatten();
    bindgen::builder()
        .header_contents("bindings.h", HEADERS)
        .clang_args(search_path.map(|dir| format!("-I{}", dir.display())))
        .allowlist_type("ibv_.*|verbs_context")
        .allowlist_type(
            "ib_uverbs_(ioctl_hdr|attr|gid_entry|.*_event_desc|create_comp_channel_resp)",
        )
        .allowlist_type("ib_uverbs_write_cmds|uverbs_(default_objects|methods_device|attrs_.*)")
        .allowlist_var("IBV_.*|IB_USER_VERBS_.*|UVERBS_.*")
        .allowlist_type("rdma_ucm_.*|ib_uverbs_qp_attr")
        .allowlist_var("RDMA_(USER_CM_CMD|OPTION)_.*")
        .blocklist_type("rdma_ucm_write_cm_event")
        .allowlist_file(".*/ferrule/(faults|ultra_ethernet).h")
        .blocklist_type("pthread_(mutex|cond)_t|timespec")
        .prepend_enum_name(false)
        .generate_comments(false)
        .derive_debug(false)
        .derive_default(true)
        .generate()?
        .write_to_file(out.join("bindings.rs"))?;
    Ok(())
}

/// Compiles every C file of the hooks, against cbindgen's declarations of the Rust that they call.
fn compile_hooks(sysroot: Option<&str>, out: &Path) -> Result<Vec<PathBuf>> {
    const EDGE: &str = "src/standin/edge";
    /// These have structures that the hooks keep for Rust.
    const MAPPINGS: &str = "src/memory/mappings.rs";
    const UNMAPPING: &str = "src/memory/unmapping.rs";
    for input in [EDGE, MAPPINGS, UNMAPPING, HOOKS] {
        println!("cargo::rerun-if-changed={input}");
    }
    let sources = cbindgen::Builder::new()
        .with_src(format!("{EDGE}/mod.rs"))
        .with_src(MAPPINGS)
        .with_src(UNMAPPING);
    let declarations = sources.with_config(cbindgen::Config {
        language: cbindgen::Language::C,
        no_includes: true,
        usize_is_size_t: true,
        ..cbindgen::Config::default()
    });
    declarations.generate()?.write_to_file(out.join("standin.h"));

    let objects = cc::Build::new()
        .files(hook_sources()?)
        .include(out)
        .std("gnu11")
        .define("_GNU_SOURCE", None)
        .flag("-fvisibility=hidden")
        .flags(sysroot.map(|sysroot| format!("--sysroot={sysroot}")))
        .warnings_into_errors(true)
        .try_compile_intermediates()?;
    Ok(objects)
}

fn hook_sources() -> Result<Vec<PathBuf>> {
    let mut sources = Vec::new();
    for entry in fs::read_dir(HOOKS)? {
        sources.push(entry?.path());
    }
    sources.retain(|path| path.extension().is_some_and(|extension| extension == "c"));
    sources.sort();
    Ok(sources)
}

/// Links the hooks into `libferrule.so`. The tests keep libc's functions, and so does the command,
/// but for those of crypto.c.
fn link_hooks(objects: &[PathBuf], out: &Path) -> Result {
    let link =
        |argument: &dyn std::fmt::Display| println!("cargo::rustc-cdylib-link-arg={argument}");
    // For the script that links, below.
    let quoted: String = objects.iter().map(|object| format!("{object:?}\n")).collect();
    fs::write(out.join("hooks.txt"), quoted)?;
    for (source, object) in hook_sources()?.iter().zip(objects) {
        let is_for_command = source.ends_with("crypto.c");
        if is_for_command {
            println!("cargo::rustc-link-arg-bins={}", object.display());
        }
        // See `WRAP` in hook.h.
        let text = fs::read_to_string(source)?;
        let definitions = text.lines().filter(|line| line.starts_with("WRAP"));
        for name in definitions.filter_map(|line| line.split(", ").nth(1)) {
            link(&format!("-Wl,--wrap={name}"));
            if is_for_command {
                println!("cargo::rustc-link-arg-bins=-Wl,--wrap={name}");
            }
        }
    }
    // Rustc passes a version script of its own, and GNU ld refuses a second. So we link with LLD,
    // through the script that also copies the library for the command.
    let top = env::var("CARGO_MANIFEST_DIR")?;
    link(&format!("-Wl,--version-script={top}/{HOOKS}/exports.map"));
    link(&format!("-B{top}/{CARRIER}"));
    link(&"-fuse-ld=bfd");
    println!("cargo::rustc-env=LLD_PATH={}", find_lld()?.display());
    // One name, however the library is reached, so that the loader never maps it twice.
    link(&"-Wl,-soname,libferrule.so");
    // Libibverbs, our threads and the exit handlers all keep pointers into the library.
    link(&"-Wl,-z,nodelete");
    Ok(())
}

/// The LLD that comes with Rust, or else the system's.
fn find_lld() -> Result<PathBuf> {
    let sysroot = Command::new(env::var("RUSTC")?).args(["--print", "sysroot"]).output()?.stdout;
    let (sysroot, host) = (String::from_utf8(sysroot)?, env::var("HOST")?);
    let bundled = PathBuf::from(format!("{}/lib/rustlib/{host}/bin/gcc-ld/ld.lld", sysroot.trim()));
    Ok(if bundled.exists() { bundled } else { "ld.lld".into() })
}

/// Links a copy of `libferrule.so` into the command.
fn carry_library(out: &Path) -> Result {
    let top = env::var("CARGO_MANIFEST_DIR")?;
    println!("cargo::rerun-if-changed={CARRIER}/carried.s");
    println!("cargo::rerun-if-changed={CARRIER}/ld.bfd");
    println!("cargo::rustc-link-arg-bins=-Wa,-I{}", out.display());
    println!("cargo::rustc-link-arg-bins={top}/{CARRIER}/carried.s");
    Ok(())
}
