//! The TSS fuzz target: packets that are sealed and then changed, replayed or made up.

use super::{OVERHEAD, Opener, ReplayWindows, Sealer, text_of};
use crate::host::settings::{Encryption, Key, KeyMode};
use crate::transport::Packet;
use crate::transport::fuzz::Script;
use crate::wire::ip::{DEFAULT_HOP_LIMIT, Envelope, Protocol};
use crate::wire::uet::Owner;

pub fn run(input: &[u8]) {
    use KeyMode::*;
    let script = &mut Script(input);
    let modes = [(Direct, Direct), (Cluster, Cluster), (Server, Client), (Client, Server)];
    let (sender, receiver) = modes[script.below(modes.len())];
    let settings = |mode| Encryption { key: Key::new([7; 32]), mode, rekey_mask: 0xf0 };
    let start = u128::from(script.byte()) << 71 | u128::from(u32::MAX - script.below(8) as u32);
    let sealer = Sealer::starting_at(&settings(sender), start);
    let (mut opener, mut windows) = (Opener::new(&settings(receiver)), ReplayWindows::default());
    while !script.is_over() {
        let [src, dst] = match script.flag() {
            true => [[10; 4].into(), [11; 4].into()],
            false => [[10; 16].into(), [11; 16].into()],
        };
        let (protocol, hop_limit) = (Protocol::ALL[1 + script.below(2)], DEFAULT_HOP_LIMIT);
        let envelope = Envelope { protocol, src, dst, src_port: 1, traffic_class: 0, hop_limit };
        let text = script.bytes(64).to_vec();
        let mut sealed = vec![0; text.len() + OVERHEAD];
        text_of(&mut sealed).copy_from_slice(&text);
        sealer.seal(&envelope, &mut sealed);
        assert_eq!(Owner::of(&sealed), Owner::of(&text));

        let (mut changed, at) = (sealed.clone(), script.below(sealed.len()));
        changed.splice(at..(at + script.below(64)).min(sealed.len()), script.bytes(24).to_vec());
        Owner::of(&changed);
        assert_eq!(opener.open(&Packet::new(envelope, &changed)).is_ok(), changed == sealed);

        let (header, packet) = opener.open(&Packet::new(envelope, &sealed)).unwrap();
        assert_eq!(packet.bytes.to_vec(), text);
        assert!(windows.admit(src, &header) && !windows.admit(src, &header));
    }
}

#[test]
fn only_what_was_sealed_opens() {
    crate::transport::fuzz::replay("tss", run);
}
