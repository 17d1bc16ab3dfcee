//! Where a profile's devices are on the PCI bus.

use std::fmt;

/// More bridges than any machine has, and few enough for the hooks' buffers.
const MAX_DEPTH: usize = 12;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Pci {
    pub vendor: u16,
    pub device: u16,
    pub driver: Option<String>,
    /// Of the first devices. With none they are virtual.
    pub(super) paths: Vec<PciPath>,
    pub(super) numa_nodes: Vec<i32>,
}

impl Pci {
    /// The devices that the profile does not place are like its last, each in the next domain.
    pub fn path(&self, number: usize) -> Option<PciPath> {
        let highest = self.paths.iter().map(|path| path.domain).max()?;
        let beyond = || {
            let domain = highest.wrapping_add((number + 1 - self.paths.len()) as u32);
            Some(PciPath { domain, ..self.paths.last()?.clone() })
        };
        self.paths.get(number).cloned().or_else(beyond)
    }

    pub fn numa_node(&self, number: usize) -> i32 {
        self.numa_nodes.get(number).or(self.numa_nodes.last()).copied().unwrap_or(-1)
    }
}

/// `pci0000:ae/0000:ae:00.0/0000:af:00.0`: a root bus, the bridges, and then the device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PciPath {
    domain: u32,
    /// Each one's bus, slot and function. Never empty.
    functions: Vec<[u8; 3]>,
}

impl PciPath {
    /// The root may be left out, and so may the domain, as by `lspci`.
    pub(super) fn parse(text: &str) -> Option<Self> {
        let text = text.trim_matches('/').to_lowercase();
        let text = text.trim_start_matches("sys/").trim_start_matches("devices/");
        let mut names = text.split('/').peekable();
        let root = names.next_if(|name| name.starts_with("pci"));
        let (domains, functions): (Vec<_>, Vec<_>) = names.map(function).collect::<Option<_>>()?;
        let path = Self { domain: *domains.first()?, functions };
        let is_valid = domains.iter().all(|&domain| domain == path.domain)
            && domains.len() <= MAX_DEPTH
            && path.functions.is_sorted_by(|above, below| above[0] < below[0])
            && root.is_none_or(|root| root == path.root());
        is_valid.then_some(path)
    }

    pub fn root(&self) -> String {
        format!("pci{:04x}:{:02x}", self.domain, self.functions[0][0])
    }

    /// From the root down.
    pub fn addresses(&self) -> impl Iterator<Item = String> {
        self.functions.iter().map(|[bus, slot, function]| {
            format!("{:04x}:{bus:02x}:{slot:02x}.{function}", self.domain)
        })
    }

    /// The device's own.
    pub fn address(&self) -> String {
        self.addresses().last().expect("it is never empty")
    }
}

fn function(name: &str) -> Option<(u32, [u8; 3])> {
    let (rest, function) = name.split_once('.')?;
    let (domain, bus, slot) = match rest.split(':').collect::<Vec<_>>()[..] {
        [bus, slot] => ("0", bus, slot),
        [domain, bus, slot] => (domain, bus, slot),
        _ => return None,
    };
    let number = |text, most| u8::from_str_radix(text, 16).ok().filter(|&number| number <= most);
    let numbers = [number(bus, 0xff)?, number(slot, 0x1f)?, number(function, 7)?];
    Some((u32::from_str_radix(domain, 16).ok()?, numbers))
}

/// Its folder in sysfs.
impl fmt::Display for PciPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "/sys/devices/{}", self.root())?;
        self.addresses().try_for_each(|address| write!(f, "/{address}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_is_read_as_tools_print_it() {
        let whole = "/sys/devices/pci0000:ae/0000:ae:00.0/0000:af:00.1";
        for text in [whole, "pci0000:AE/0000:AE:00.0/0000:AF:00.1/", "ae:00.0/af:00.1"] {
            assert_eq!(PciPath::parse(text).unwrap().to_string(), whole);
        }
        assert_eq!(PciPath::parse("10000:01:00.0").unwrap().address(), "10000:01:00.0");
        for text in ["", "pci0000:ae", "pci0000:00/ae:00.0", "../af:00.0", "af:00.0/af:00.0"] {
            assert_eq!(PciPath::parse(text), None, "{text}");
        }
    }
}
