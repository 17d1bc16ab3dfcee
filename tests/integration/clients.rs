//! Programs that users would write: the examples, the header's languages and a Rust client.

use std::path::Path;

use crate::harness::{
    Finished, Host, Link, Network, both_cores, c_program, checkout, on_each_link, prefix,
    rdma_sys_client, scratch_dir, variants,
};

fn check_the_ru_example(program: &Path, server: &Host, client: &Host) {
    let link = server.link;
    let mut first = server.ferrule("").arg(program).args(["server", &client.address]).spawn();
    first.wait_for_output("ready");
    let client = client.ferrule("").arg(program).args(["client", &server.address]).run();
    let server = first.finish();

    assert!(server.stdout.ends_with("server: received \"hello from the client\"\n"), "{server}");
    assert!(client.stdout.ends_with("client: received \"hello from the server\"\n"), "{client}");
    for side in [server, client] {
        side.counters.assert_only(link);
        assert_eq!(side.stderr, "");
    }
}

#[test]
fn the_ru_example_builds_and_runs_as_its_comment_says() {
    let (host, dir) = (Host::new(Link::Udp), scratch_dir());
    let program = dir.path().join("ru_hello");
    host.command("sh -c")
        .arg(r#"cc "$0" -o "$1" $(pkg-config --cflags --libs ferrule)"#)
        .args([&checkout().join("examples/ru_hello.c"), &program])
        .env("PKG_CONFIG_PATH", prefix().join("lib/pkgconfig"))
        .run();
    check_the_ru_example(&program, &host.at("127.0.0.1"), &host.at("127.0.0.2"));
}

fn the_ru_example(network: &Network) {
    check_the_ru_example(&c_program("ru_hello"), &network.server, &network.client);
}
variants!(the_ru_example {
    raw: &Network::veth(Link::Raw, Family::V4),
    udp: &Network::veth(Link::Udp, Family::V4),
    raw_ipv6: &Network::veth(Link::Raw, Family::V6),
    udp_ipv6: &Network::veth(Link::Udp, Family::V6),
});

/// Its ranks compare every byte and immediate themselves.
fn run_the_launcher_example(host: &Host, options: &str) -> Finished {
    let launcher = host.ferrule("").options(options).arg(c_program("ru_launcher"));
    let _cores = both_cores();
    let finished = launcher.run();
    assert_eq!(finished.stdout.matches("was killed and replaced\n").count(), 2, "{finished}");
    assert!(finished.stdout.ends_with("round 8: all 4 ranks have the right data\n"), "{finished}");
    assert_eq!(finished.counters.processes, 1 + 4 + 2, "{finished}");
    finished.counters.assert_only(host.link);
    finished
}

fn the_launcher_example(link: Link) {
    assert_eq!(run_the_launcher_example(&Host::new(link).checked(), "").stderr, "");
}

fn the_launcher_example_under_loss(link: Link) {
    let finished = run_the_launcher_example(&Host::new(link), "--drop 5%");
    assert!(finished.counters["injected_drops"] > 0, "{finished}");
}
on_each_link!(the_launcher_example, the_launcher_example_under_loss);

#[test]
fn the_header_serves_c11_and_cxx17() {
    for program in ["header-c11", "header-cxx17"] {
        Host::new(Link::Auto).ferrule("").arg(c_program(program)).run();
    }
}

fn rdma_sys(link: Link) {
    Host::new(link).ferrule("").arg(rdma_sys_client()).run().counters.assert_only(link);
}
on_each_link!(rdma_sys);
