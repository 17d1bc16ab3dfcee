//! Builds what Rust cannot express: the C header, the bindings to it, and the libc hooks.

#[path = "include/generate.rs"]
mod header;

use std::error::Error;
use std::path::{Path, PathBuf};
use std::{env, fs};

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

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
    // One name, however the library is reached, so that the loader never maps it twice.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libferrule.so");
    Ok(())
}

/// The folder that holds rdma-core's `infiniband/`, if it is not the system's.
fn stock_include_dir() -> Option<PathBuf> {
    println!("cargo::rerun-if-env-changed=IBVERBS_INCLUDE_DIR");
    let dir = PathBuf::from(env::var_os("IBVERBS_INCLUDE_DIR")?);
    (dir != Path::new("") && dir != Path::new("/usr/include")).then_some(dir)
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
    fs::copy("include/ferrule/ultra_ethernet.h", include.join("ferrule/ultra_ethernet.h"))?;
    Ok(())
}

/// Runs bindgen on the generated header, so that Rust sees the very layout that C does.
fn write_bindings(stock_dir: Option<&Path>, out: &Path) -> Result {
    const HEADERS: &str = "#include <infiniband/verbs.h>
                           #include <rdma/ib_user_ioctl_cmds.h>
                           #include <rdma/ib_user_verbs.h>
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
        .allowlist_file(".*/ferrule/ultra_ethernet.h")
        .blocklist_type("pthread_(mutex|cond)_t|timespec")
        .prepend_enum_name(false)
        .generate_comments(false)
        .derive_debug(false)
        .derive_default(true)
        .generate()?
        .write_to_file(out.join("bindings.rs"))?;
    Ok(())
}
