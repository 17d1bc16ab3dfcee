//! `ferrule dissector`: what tshark shows with it, beside what our own parser reads.

mod built;
mod captured;
mod examples;
mod frame;
mod parsed;
pub mod tshark;

use std::fs;
use std::path::Path;

use crate::harness::{Host, Link, checkout, prefix, scratch_dir};

const INSTALLED: &str = "share/ferrule/uet.lua";

fn printed(prefix: &Path) -> String {
    Host::new(Link::Auto).command("").arg(prefix.join("bin/ferrule")).arg("dissector").run().stdout
}

pub fn is_installed(prefix: &Path) {
    assert!(fs::read_to_string(prefix.join(INSTALLED)).unwrap() == printed(prefix));
}

#[test]
fn the_installed_file_is_what_the_command_prints() {
    is_installed(prefix());
}

#[test]
fn it_loads_from_a_users_plugin_folder() {
    let home = scratch_dir();
    let (plugins, capture) =
        (home.path().join(".local/lib/wireshark/plugins"), home.path().join("uud.pcap"));
    fs::create_dir_all(&plugins).unwrap();
    fs::write(plugins.join("uet.lua"), printed(prefix())).unwrap();
    fs::copy(checkout().join("tests/captures/uet/uud.pcap"), &capture).unwrap();
    // The CRC is checked only on request.
    let options = "-Y uet -T fields -e uet.pds.type -e uet.crc.status";
    let shown = tshark::command(home.path(), &capture).line(options).run();
    assert_eq!(shown.stdout, "6\t\n6\t\n", "{shown}");
}
