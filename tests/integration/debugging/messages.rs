//! What Ferrule says on stderr: of mistakes, of settings, and of correct programs nothing.

use super::{cases, tool};
use crate::harness::{Family, Host, Link, Network, User, on_each_link, prefix};

fn mistakes_are_explained(link: Link) {
    let finished = cases(&Host::new(link), "explanations").run();
    assert!(finished.stderr.contains("more messages were withheld"), "{finished}");
}
on_each_link!(mistakes_are_explained);

#[test]
fn the_log_can_be_turned_off() {
    let command = cases(&Host::new(Link::Auto), "objects.bad_queue_pairs").options("--log off");
    assert_eq!(command.run().stderr, "");
}

#[test]
fn correct_programs_hear_nothing() {
    let network = Network::veth(Link::Udp, Family::V4);
    // The interface's other address has no device, and libfabric tries it.
    let host = network.server.at(&network.server.address);
    for line in ["ibv_devinfo -v", "fi_info -p verbs", "ucx_info -d"] {
        let finished = host.ferrule(line).run();
        assert!(finished.stdout.contains("ferrule0") && finished.stderr.is_empty(), "{finished}");
    }
    for line in ["ib_send_bw -F -n 50 -s 1000", "ib_read_lat -F -n 50"] {
        for side in network.run_pair(line) {
            assert!(!side.stderr.contains("ferrule["), "{side}");
        }
    }
}

#[test]
fn settings_are_taken_as_people_type_them() {
    let mut command = tool(&Host::new(Link::Auto), User::Nobody, "run -- ibv_devinfo");
    for (name, value) in [
        ("FERRULE_NETDEV", " lo "),
        ("FERRULE_LINK", "UDP "),
        ("FERRULE_OFFLOAD", "No"),
        ("FERRULE_DROP", "5 %"),
        ("FERRULE_ECN", "0.05"),
        ("FERRULE_DELAY", "1 MS - 2ms"),
        ("FERRULE_SEED", " 7"),
        ("FERRULE_MAX_MTU", " 512"),
        ("FERRULE_PCAP", ""),
        ("FERRULE_FAIL_CALL", " "),
    ] {
        command = command.env(name, value);
    }
    let finished = command.run();
    assert!(finished.stdout.contains("512 (2)"), "{finished}");
    let [line] = finished.stderr.lines().collect::<Vec<_>>()[..] else { panic!("{finished}") };
    assert!(line.ends_with("injecting faults with --seed 7"), "{finished}");
}

#[test]
fn every_setting_names_itself_when_its_value_is_bad() {
    let host = Host::new(Link::Auto);
    for setting in ferrule::host::settings::ALL {
        // Any text is a path.
        if ["FILE", "DIR"].contains(&setting.value_name) {
            continue;
        }
        let command = host.command_as(User::Nobody, "ibv_devinfo").env(&setting.variable(), "-7x");
        let finished =
            command.env("LD_PRELOAD", prefix().join("lib/libferrule.so")).run_to_failure();
        let line = finished.stderr.lines().next().unwrap_or_default();
        let parts = [&setting.variable(), "'-7x'", "accepted: "];
        assert!(parts.iter().all(|part| line.contains(part)), "{finished}");
    }
}

#[test]
fn a_misspelt_name_is_pointed_out_once() {
    let command = Host::new(Link::Auto).ferrule("sh -c").arg("ls / && ibv_devinfo");
    let finished = command.env("FERRULE_DORP", "5%").run();
    let [line] = finished.stderr.lines().collect::<Vec<_>>()[..] else { panic!("{finished}") };
    assert!(line.contains("FERRULE_DORP") && line.ends_with("FERRULE_DROP?"), "{finished}");
}
