//! Programs that users would write: the example, the header's languages and a Rust client.

use crate::harness::{
    Host, Link, c_program, checkout, on_each_link, prefix, rdma_sys_client, scratch_dir, variants,
};

/// Builds and runs the example with the commands in its first comment.
fn the_ru_example(link: Link) {
    let (host, dir) = (Host::new(link), scratch_dir());
    let program = dir.path().join("ru_hello");
    host.command("sh -c")
        .arg(r#"cc "$0" -o "$1" $(pkg-config --cflags --libs ferrule)"#)
        .args([&checkout().join("examples/ru_hello.c"), &program])
        .env("PKG_CONFIG_PATH", prefix().join("lib/pkgconfig"))
        .run();

    let mut server =
        host.at("127.0.0.1").ferrule("").arg(&program).line("server 127.0.0.2").spawn();
    server.wait_for_output("ready");
    let client = host.at("127.0.0.2").ferrule("").arg(&program).line("client 127.0.0.1").run();
    let server = server.finish();

    assert!(server.stdout.ends_with("server: received \"hello from the client\"\n"), "{server}");
    assert!(client.stdout.ends_with("client: received \"hello from the server\"\n"), "{client}");
    for side in [server, client] {
        side.counters.assert_only(link);
        assert_eq!(side.stderr, "");
    }
}
variants!(the_ru_example { raw: Link::Raw, udp: Link::Udp });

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
