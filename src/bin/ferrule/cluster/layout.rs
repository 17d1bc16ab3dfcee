//! The addresses of a cluster's hosts, and the variables that tell each host which it is.

use ferrule::host::settings::{self, Netdev};
use ferrule::link::cluster::{self, host_name};
use std::ffi::OsString;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::Path;

pub const MAX_HOSTS: u8 = 128;
pub const MAX_NICS: u8 = 8;
pub const RANK: &str = "FERRULE_RANK";
pub const NETDEV: &str = "FERRULE_NETDEV";

#[derive(Clone, Copy)]
pub struct Layout {
    pub size: u8,
    pub nics: u8,
    /// The second byte of every address, if the hosts have no namespaces.
    pub loopback: Option<u8>,
}

pub fn interface_name(nic: u8) -> String {
    format!("eth{nic}")
}

/// A locally administered one that ends with the IPv4 address.
pub fn mac(rank: u8, nic: u8) -> [u8; 6] {
    [2, 0, 10, nic, 0, rank + 1]
}

/// The one that the kernel would derive from the MAC address.
fn link_local(rank: u8, nic: u8) -> Ipv6Addr {
    let [a, b, c, d, e, f] = mac(rank, nic);
    [0xfe, 0x80, 0, 0, 0, 0, 0, 0, a ^ 2, b, c, 0xff, 0xfe, d, e, f].into()
}

impl Layout {
    pub fn is_isolated(&self) -> bool {
        self.loopback.is_none()
    }

    pub fn ipv4(&self, rank: u8, nic: u8) -> IpAddr {
        match self.loopback {
            None => Ipv4Addr::new(10, nic, 0, rank + 1).into(),
            Some(cluster) => Ipv4Addr::new(127, cluster, nic, rank + 1).into(),
        }
    }

    /// Those of one NIC, IPv4 first.
    pub fn addresses(&self, rank: u8, nic: u8) -> impl Iterator<Item = IpAddr> + use<> {
        let ipv6 = self.is_isolated().then(|| link_local(rank, nic).into());
        [self.ipv4(rank, nic)].into_iter().chain(ipv6)
    }

    pub fn all_addresses(&self, rank: u8) -> Vec<IpAddr> {
        (0..self.nics).flat_map(|nic| self.addresses(rank, nic)).collect()
    }

    /// The NICs that a value of `--netdev` means. An address stands for its NIC on every host, and
    /// loopback for all of them, so that a setting that keeps a test on this machine can stay.
    pub fn chosen_nics(&self, netdev: &str) -> Result<Vec<u8>, String> {
        let mut chosen = Vec::new();
        for netdev in settings::parse([(NETDEV.into(), netdev.into())]).settings.netdev {
            let is_it = |&nic: &u8| match &netdev {
                Netdev::Name(name) => *name == interface_name(nic),
                Netdev::Address(it) => (0..self.size).any(|rank| self.ipv4(rank, nic) == *it),
            };
            match ((0..self.nics).find(is_it), &netdev) {
                (Some(nic), _) if chosen.contains(&nic) => {}
                (Some(nic), _) => chosen.push(nic),
                (None, Netdev::Name(name)) if name == "lo" => {}
                (None, Netdev::Address(address)) if address.is_loopback() => {}
                (None, _) => {
                    let names: Vec<_> = (0..self.nics).map(interface_name).collect();
                    return Err(format!(
                        "{NETDEV} (--netdev): the cluster's hosts have no '{netdev}'; accepted: \
                         {}, or lo for all",
                        names.join(", ")
                    ));
                }
            }
        }
        Ok(if chosen.is_empty() { (0..self.nics).collect() } else { chosen })
    }

    /// Every command on the host gets these, whatever it would inherit.
    pub fn variables(&self, rank: u8, nics: &[u8], folder: &Path) -> Vec<(OsString, OsString)> {
        let hosts: Vec<_> = (0..self.size).map(|rank| self.ipv4(rank, 0).to_string()).collect();
        let netdev = |&nic: &u8| match self.loopback {
            None => interface_name(nic),
            Some(_) => self.ipv4(rank, nic).to_string(),
        };
        let mut variables = vec![
            (RANK, rank.to_string()),
            ("FERRULE_SIZE", self.size.to_string()),
            ("FERRULE_HOSTS", hosts.join(",")),
            (cluster::VARIABLE, folder.display().to_string()),
            (NETDEV, nics.iter().map(netdev).collect::<Vec<_>>().join(",")),
        ];
        variables.extend(self.is_isolated().then(|| ("HOSTNAME", host_name(rank.into()))));
        variables.into_iter().map(|(name, value)| (name.into(), value.into())).collect()
    }
}
