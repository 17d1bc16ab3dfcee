//! Two hosts that can reach each other, and the client-and-server runs between them.

use super::install::Lock;
use super::process::wait_until;
use super::{Finished, Host, Link, Run, both_cores};

/// Where perftest, the pingpongs and our own programs swap addresses.
pub const TCP_PORT: u16 = 18515;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Family {
    V4,
    V6,
}

/// Holds [`both_cores`] for as long as it lives, so a test can have only one at a time.
pub struct Network {
    pub link: Link,
    pub server: Host,
    pub client: Host,
    /// Where the client finds the server's TCP port. Some tools can only use IPv4 for that.
    pub tcp_address: String,
    /// A veth pair ends with the namespace of either end.
    _far_end: Host,
    _cores: Lock,
}

impl Network {
    /// Server and client share 127.0.0.1.
    pub fn loopback(link: Link) -> Self {
        let host = Host::new(link);
        let tcp_address = host.address.clone();
        Self::of(host.clone(), host, tcp_address)
    }

    fn of(server: Host, client: Host, tcp_address: String) -> Self {
        let (link, _far_end) = (server.link, client.clone());
        Self { link, server, client, tcp_address, _far_end, _cores: both_cores() }
    }

    /// Two namespaces, joined by `veth0` with an MTU of 1500. The devices use `family`.
    pub fn veth(link: Link, family: Family) -> Self {
        let (mut server, mut client) = (Host::new(link), Host::new(link));
        let peer = client.namespace_pid();
        server.command(&format!("ip link add veth0 type veth peer name veth0 netns {peer}")).run();

        for (host, number) in [(&mut server, 1), (&mut client, 2)] {
            let (v4, v6) = (format!("192.0.2.{number}"), format!("2001:db8::{number}"));
            host.command(&format!("ip address add {v4}/24 dev veth0")).run();
            host.command(&format!("ip address add {v6}/64 dev veth0 nodad")).run();
            // A link-local address would turn up a second later, in the middle of the test.
            host.command("ip link set veth0 mtu 1500 addrgenmode none").run();
            host.command("ip link set veth0 up").run();
            (host.netdev, host.address) = match family {
                Family::V4 => ("veth0".into(), v4),
                Family::V6 => (v6.clone(), v6),
            };
        }
        for host in [&server, &client] {
            let is_up = || host.command("ip link show veth0").run().stdout.contains("state UP");
            assert!(wait_until(is_up), "veth0 did not come up");
        }
        Self::of(server, client, "192.0.2.1".into())
    }

    /// For a server that listens on its device's address alone.
    pub fn with_tcp_on_device(self) -> Self {
        Self { tcp_address: self.server.address.clone(), ..self }
    }

    /// The client moves in with the server.
    pub fn on_one_host(self) -> Self {
        Self { client: self.server.clone(), ..self }
    }

    /// Long messages go through the rings.
    pub fn without_single_copy(mut self) -> Self {
        (self.server.single_copy, self.client.single_copy) = (false, false);
        self
    }

    pub fn adversarial(self) -> Self {
        Self { server: self.server.adversarial(), client: self.client.adversarial(), ..self }
    }

    pub fn checked(self) -> Self {
        Self { server: self.server.checked(), client: self.client.checked(), ..self }
    }

    /// Runs `line` as a server, then with the server's address as a client. Both must succeed,
    /// and the traffic must take this network's link. Returns the server, then the client.
    #[track_caller]
    pub fn run_pair(&self, line: &str) -> [Finished; 2] {
        self.run_pair_with(TCP_PORT, |host| host.ferrule(line))
    }

    /// The same for a command that needs more than a line, or listens on another TCP port.
    #[track_caller]
    pub fn run_pair_with(&self, port: u16, command: impl Fn(&Host) -> Run) -> [Finished; 2] {
        let mut server = command(&self.server).spawn();
        server.wait_until_listening(port);
        let client = command(&self.client).arg(&self.tcp_address).run();
        let server = server.finish();

        client.counters.assert_only(self.link);
        server.counters.assert_none_but(self.link);
        assert!(server.counters["rx_packets"] > 0, "{server}");
        [server, client]
    }
}
