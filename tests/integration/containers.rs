//! The Dockerfile and the examples for Compose and Kubernetes, on a real engine.

use std::process::Command;

use serde_json::{Value, json};

use crate::harness::docker::{Container, InternalNetwork, docker, image, unique_name};
use crate::harness::{
    Finished, Host, Link, Process, TCP_PORT, both_cores, c_program, checkout, scratch_dir, tools,
};

const LOCKED_DOWN: &str = "--user 65534:65534 --cap-drop ALL --read-only";

/// Two containers, or one twice, and the link that Ferrule should choose between them.
struct Pair<'a> {
    server: &'a Container,
    client: &'a Container,
    /// The server's.
    address: String,
    link: Link,
}

impl<'a> Pair<'a> {
    fn new(server: &'a Container, client: &'a Container, link: Link) -> Self {
        Self { server, client, address: server.address(), link }
    }

    fn start_perftest(&self, line: &str) -> [Process; 2] {
        let mut server = self.server.ferrule(line).spawn();
        let listeners = format!("ss --no-header --listening --tcp sport = {TCP_PORT}");
        server.wait_for("a listener", |_| !self.server.command(&listeners).run().stdout.is_empty());
        [server, self.client.ferrule(line).arg(&self.address).spawn()]
    }

    fn perftest(&self) {
        let [server, client] = self.start_perftest("ib_write_bw -F -n 100");
        for side in [client.finish(), server.finish()] {
            assert!(side.stdout.contains(" 65536      100 "), "{side}");
            side.counters.assert_only(self.link);
        }
    }

    fn rping(&self) {
        let mut server = self.server.ferrule("stdbuf -oL rping -s -d -V -C 3").spawn();
        server.wait_for_output("rdma_listen");
        let client = self.client.ferrule("rping -c -v -V -C 3 -a").arg(&self.address).run();
        assert_eq!(client.stdout.matches("ping data: rdma-ping-").count(), 3, "{client}");
        client.counters.assert_only(self.link);
        server.finish().counters.assert_only(self.link);
    }

    /// The example needs an address for each side.
    fn ru(&self, [server_address, client_address]: [&str; 2], link: Link) {
        let hello = |container: &Container, address: &str| {
            container.ferrule("").options(&format!("--netdev {address}")).arg(c_program("ru_hello"))
        };
        let mut server =
            hello(self.server, server_address).args(["server", client_address]).spawn();
        server.wait_for_output("ready");
        let client = hello(self.client, client_address).args(["client", server_address]).run();
        for (side, peer) in [(client, "server"), (server.finish(), "client")] {
            assert!(side.stdout.contains(&format!("received \"hello from the {peer}\"")), "{side}");
            side.counters.assert_only(link);
        }
    }

    /// RU between two processes of one address.
    fn ru_perf(&self) {
        let line = "ferrule perf send_bw -n 100 --check";
        let [server, client] = self.start_perftest(line);
        for side in [client.finish(), server.finish()] {
            side.counters.assert_only(self.link);
        }
    }

    /// Starts a stream that would outlast the test, and returns its client once data flows.
    fn start_stream(&self) -> Process {
        let [_server, mut client] = self.start_perftest("ib_write_bw -F -D 500");
        client.wait_for("a megabyte to leave", |_| {
            let sent = self.client.command("cat /sys/class/net/eth0/statistics/tx_bytes").run();
            sent.stdout.trim().parse::<u64>().unwrap() > 1 << 20
        });
        client
    }
}

/// Builds what the tests need, then waits for their turn.
fn turn() -> impl Sized {
    image();
    c_program("ru_hello");
    both_cores()
}

fn across_a_network(options: &str, link: Link) {
    let (_turn, network) = (turn(), InternalNetwork::create());
    let [server, client] = [(); 2].map(|()| Container::start(&network.name, options));
    let pair = Pair::new(&server, &client, link);
    pair.perftest();
    pair.rping();
    pair.ru([&pair.address, &client.address()], link);
}

#[test]
fn with_dockers_defaults() {
    across_a_network("", Link::Udp);
}

#[test]
fn with_no_root_no_capabilities_and_a_read_only_root() {
    across_a_network(LOCKED_DOWN, Link::Udp);
}

#[test]
fn between_a_container_with_raw_sockets_and_one_without() {
    let (_turn, network) = (turn(), InternalNetwork::create());
    let [server, client] =
        ["", LOCKED_DOWN].map(|options| Container::start(&network.name, options));
    let [server, client] =
        Pair::new(&server, &client, Link::Udp).start_perftest("ib_read_bw -F -n 100");
    client.finish().counters.assert_only(Link::Udp);
    server.finish().counters.assert_only(Link::Udp);
}

fn in_one_namespace(pair: &Pair) {
    pair.perftest();
    pair.rping();
    pair.ru_perf();
    pair.ru(["127.0.0.1", "127.0.0.2"], Link::Udp);
}

#[test]
fn with_no_network() {
    let _turn = turn();
    let container = &Container::start("none", "");
    let address = "127.0.0.1".into();
    in_one_namespace(&Pair { server: container, client: container, address, link: Link::Auto });
}

#[test]
fn in_a_pod() {
    let (_turn, network) = (turn(), InternalNetwork::create());
    let server = Container::start(&network.name, "");
    let client = Container::start(&format!("container:{}", server.name), "");
    in_one_namespace(&Pair::new(&server, &client, Link::Auto));
}

#[track_caller]
fn assert_out_of_retries(client: &Finished) {
    const IBV_WC_RETRY_EXC_ERR: u32 = 12;
    assert!(client.stderr.contains(&format!("Failed status {IBV_WC_RETRY_EXC_ERR}:")), "{client}");
    assert_eq!(client.status.code(), Some(1), "{client}");
    assert!(client.counters["retransmits"] > 0, "{client}");
}

#[test]
fn through_a_disconnect() {
    let (_turn, network) = (turn(), InternalNetwork::create());
    let [server, client] = [(); 2].map(|()| Container::start(&network.name, ""));
    let stream = Pair::new(&server, &client, Link::Udp).start_stream();
    docker(&format!("network disconnect {} {}", network.name, server.name));
    assert_out_of_retries(&stream.wait());

    // The first server is still there, and holds the sockets of an interface that has gone.
    docker(&format!("network connect {} {}", network.name, server.name));
    Pair::new(&server, &client, Link::Udp).rping();
}

#[test]
fn through_a_killed_container() {
    let (_turn, network) = (turn(), InternalNetwork::create());
    let [server, client] = [(); 2].map(|()| Container::start(&network.name, LOCKED_DOWN));
    let stream = Pair::new(&server, &client, Link::Udp).start_stream();
    docker(&format!("kill {}", server.name));
    assert_out_of_retries(&stream.wait());

    let successor = Container::start(&network.name, LOCKED_DOWN);
    Pair::new(&successor, &client, Link::Udp).perftest();
}

#[test]
fn the_image_shows_its_device() {
    let report = docker(&format!("run --rm --name {} --network none {}", unique_name(), image()));
    assert!(report.contains("ferrule0") && report.contains("PORT_ACTIVE"), "{report}");
}

/// Such a container has no folder that allows both writing and running.
#[test]
fn the_command_alone_serves_a_read_only_container() {
    let options = format!("{LOCKED_DOWN} --env LD_PRELOAD=");
    let alone = scratch_dir();
    let _turn = turn();
    let container = Container::start("none", &options);
    container.command("cp /usr/bin/ferrule").arg(alone.path()).run();

    // The inner launcher must replace the outer one's library, and not add a second.
    let ferrule = alone.path().join("ferrule");
    let nested = container.command("").arg(&ferrule).line("run --").arg(&ferrule).line("run --");
    let finished = nested.line("sh -c").arg("echo $LD_PRELOAD; ibv_devinfo; true").run();
    let preloaded = finished.stdout.lines().next().unwrap();
    assert!(preloaded.starts_with("/proc/") && !preloaded.contains(':'), "{finished}");
    assert!(finished.stdout.contains("PORT_ACTIVE"), "{finished}");
    assert_eq!(finished.stderr, "");
}

#[test]
fn the_compose_example() {
    let (_turn, project, host) = (turn(), unique_name(), Host::new(Link::Auto));
    let plugin = Command::new("docker").args(["compose", "version"]).output().unwrap();
    let program = if plugin.status.success() { "docker compose" } else { "docker-compose" };
    let compose = |line: &str| {
        let command = host.command(program).args(["--project-name", &project, "--file"]);
        command.arg(checkout().join("examples/compose.yaml")).line(line).env("IMAGE", image())
    };
    // Taken down even if the client runs out of time.
    let client = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
        compose("run --rm -T client").spawn().wait()
    }));
    compose("down --timeout 1").run();
    let client = client.unwrap();
    assert!(client.status.success(), "{client}");
    assert!(client.stdout.contains("ferrule0"), "{client}");
    assert!(client.stdout.contains(" 65536      5000 "), "{client}");
}

/// The example's objects, once they have passed Kubernetes' schemas.
fn kubernetes_objects() -> [Value; 2] {
    const AS_JSON: &str =
        "import json, sys, yaml; print(json.dumps(list(yaml.safe_load_all(open(sys.argv[1])))))";
    let (host, example) = (Host::new(Link::Auto), checkout().join("examples/kubernetes.yaml"));
    let tool = |name: &str| host.command("").arg(tools().join("kubernetes/bin").join(name));
    let report = tool("kubernetes-validate").arg("--strict").arg(&example).run();
    assert_eq!(report.stdout.matches("INFO").count(), 2, "{report}");
    serde_json::from_str(&tool("python").args(["-c", AS_JSON]).arg(example).run().stdout).unwrap()
}

/// No Kubernetes runs here. Docker gives each pod's command its name, its index and its restrictions.
#[test]
fn the_kubernetes_example() {
    let [service, job] = kubernetes_objects();
    let (name, pod) = (&job["metadata"]["name"], &job["spec"]["template"]["spec"]);
    assert_eq!(service["spec"]["selector"], json!({ "job-name": name }));
    assert_eq!(service["metadata"]["name"], pod["subdomain"]);
    let spec = &pod["containers"][0];
    let locked_down = json!({
        "runAsNonRoot": true, "runAsUser": 65534, "runAsGroup": 65534,
        "allowPrivilegeEscalation": false, "readOnlyRootFilesystem": true,
        "capabilities": { "drop": ["ALL"] }, "seccompProfile": { "type": "RuntimeDefault" },
    });
    assert_eq!(spec["securityContext"], locked_down);

    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let words = ["command", "args"].iter().flat_map(|key| spec[key].as_array().unwrap()).map(text);
    let (_turn, network) = (turn(), InternalNetwork::create());
    let pods = [0, 1].map(|index| {
        let options = format!(
            "{LOCKED_DOWN} --security-opt no-new-privileges --env JOB_COMPLETION_INDEX={index} \
             --network-alias {}-{index}.{}",
            text(name),
            text(&pod["subdomain"])
        );
        Container::start(&network.name, &options)
    });
    // The client first, which must wait.
    let mut client = pods[1].command("").args(words.clone()).spawn();
    client.wait_for_output("Couldn't connect");
    for side in [pods[0].command("").args(words).run(), client.finish()] {
        assert!(side.stdout.contains(" 65536      5000 "), "{side}");
    }
}
