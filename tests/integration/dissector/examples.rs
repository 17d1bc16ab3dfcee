//! Packets written out byte by byte: their Info lines, and the fields that our parser skips.

use std::collections::BTreeSet;

use super::frame::{self, Frame};
use super::parsed::NOT_PARSED;
use super::tshark;
use crate::harness::scratch_dir;

/// A packet without its CRC, its Info line, and some of its fields.
const EXAMPLES: [(&str, &str, &str); 18] = [
    (
        "118cffff 00012345 00019002 050f0007 00000001 0002000f 00000000 00000000 00000010
         00000000 00000000 11223344 55667788 00000004 70696e67",
        "RUD PDC=1>? PSN=74565 [SYN AR], Send Msg=7 PID=2 Index=15 Total=4 \
         Imm=0x1122334455667788 Len=4",
        "pds.pdc_info=9 pds.start_psn=74563 ses.hd=1 ses.som=1",
    ),
    (
        "118cffff 00000000 00010000 00030001 00000001 00020000 00000000 00000000 00000000
         46657272 756c6501 00000000 00000000 00000000",
        "RUD PDC=1>? PSN=0 [SYN AR], No-op from Ferrule Msg=1 PID=2 Index=0 Total=0",
        "pds.clear_psn=4294967295",
    ),
    (
        "7190fffe 00000009 00010009 07010203 01040007 00000001 0002000f 00000000 00000000
         00000010 00000000 00000005 00000002 00001000 00001002 6869",
        "ROD_CC PDC=1>9 PSN=9 [RETX], Write Msg=7 PID=2 Index=15 Offset=4096 Total=4098 Len=2",
        "pds.ccc_id=7 pds.credit_target=66051 ses.hd=1 ses.som=0",
    ),
    (
        "3a020001 00012344 00090001 411c0007 00000001 00000000",
        "ACK PDC=9>1 PSN=74565 CACK=74564 [CLEAR], Bad key (overflow) Msg=7",
        "ses.list=1 ses.response_opcode=1",
    ),
    (
        "38400001 52f640d1 00010001 52f640d2",
        "ACK PDC=1>1 PSN=1391870162 CACK=1391870161",
        "pds.expected_psn=1391870162",
    ),
    (
        "42a00003 00000010 00090001 1108fffb 80000001 8000017f 01020300 00000002
         02010006 00000001 00070002 00001002 00001000 6869",
        "ACK_CC PDC=9>1 PSN=19 CACK=16 [ECN], OK Msg=7 Offset=4096 Len=2",
        "pds.cc_type=1 pds.ferrule=1 pds.credit=66051 pds.ooo_count=2 ses.response_opcode=2",
    ),
    (
        "480cabcd 00000010 00090001 30080000 00000000 00000000 00010203 04050607 08090a0b 0c0d0e0f",
        "ACK_CCX PDC=9>1 CACK=16 [PROBE CLOSE]",
        "pds.ccx_type=3 pds.cc_state=00:01:02:03:04:05:06:07:08:09:0a:0b:0c:0d:0e:0f",
    ),
    (
        "3b000000 00000010 00090001 02010002 00000001 00000010 6869",
        "ACK PDC=9>1 PSN=16 CACK=16, OK Len=2",
        "ses.payload_length=2 ses.job_id=1 ses.request_psn=16",
    ),
    (
        "50100d00 00000005 00090001 00000003",
        "NACK Out of order PDC=9>1 PSN=5 [RETX]",
        "pds.payload=3",
    ),
    (
        "60080721 00000005 00000000 00000000 10111213 14151617 18191a1b 1c1d1e1f",
        "NACK_CCX Out of packet buffers PDC=0>0 Packet=5",
        "pds.nt=1 pds.vendor_code=33 pds.cc_state=10:11:12:13:14:15:16:17:18:19:1a:1b:1c:1d:1e:1f",
    ),
    ("59000000 00000000 00010009 00000006", "Control Clear PDC=1>9 PSN=6", "pds.psn=0"),
    (
        "21800000 00000007 31030000 00000000 00020000 00000000 00000000 00000000 00000000
         00000000 00000000 00000000 00000002 6869",
        "RUDI Packet=7, Ferrule forwarded request Msg=0 PID=2 Index=0 Total=2 Len=2",
        "payload=68:69",
    ),
    (
        "118cffff 00000000 00010000 30030000 00000000 00020000 00000000 00000000 00000000
         00000000 00000009 00000000 00000000 00000000",
        "RUD PDC=1>? PSN=0 [SYN AR], Ferrule holder query Msg=0 PID=2 Index=0 Total=0",
        "ses.key=9",
    ),
    (
        "30800000 030b0004 00000001 0002000f 00000000 00000040 02050100 00000005",
        "UUD, Atomic Sum uint32 PID=2 Index=15 Len=4",
        "atomic.operation=2 atomic.datatype=5 atomic.control=1 payload=00:00:00:05",
    ),
    (
        "1108ffff 00000009 00010009 040b0020 00000001 0002000f 00000000 00000040 00000010
         00000000 00000005 13090200 00010203 04050607 08090a0b 0c0d0e0f 10111213 14151617
         18191a1b 1c1d1e1f",
        "RUD PDC=1>9 PSN=9 [AR], Fetching atomic Masked swap uint128 PID=2 Index=15",
        "atomic.compare=00:01:02:03:04:05:06:07:08:09:0a:0b:0c:0d:0e:0f \
         atomic.swap=10:11:12:13:14:15:16:17:18:19:1a:1b:1c:1d:1e:1f",
    ),
    (
        "1188ffff 00000009 00010009 06030007 00000001 0002000f 00000000 00000000 00000010
         00000000 00000000 00000000 00000000 00100000
         00000002 03abcdef 00000001 00000000 00000002 00000000 6869",
        "RUD PDC=1>9 PSN=9 [AR], Rendezvous send Msg=7 PID=2 Index=15 Total=1048576 Len=2",
        "rendezvous.eager_length=2 rendezvous.generation=3 rendezvous.pid_on_fep=2748 \
         rendezvous.resource_index=3567 rendezvous.offset=4294967296 rendezvous.key=8589934592",
    ),
    (
        "0c000001 000003e9 0002e002 00000007 68696869 00000000 00000000 00000000",
        "TSS SDI=1 SSI=1001 Epoch=2 Counter=0xe00200000007 Len=4",
        "tss.ciphertext=68:69:68:69",
    ),
    ("f8000000 00000000", "Unknown (0x1f) [Unknown header]", "pds.type=31"),
];

fn bytes(text: &str) -> Vec<u8> {
    hex::decode(String::from_iter(text.split_whitespace())).unwrap()
}

fn frames() -> Vec<Frame> {
    let frame = |(turn, example): (usize, &(&str, _, _))| Frame::with_crc(&bytes(example.0), turn);
    EXAMPLES.iter().enumerate().map(frame).collect()
}

#[test]
fn info_lines() {
    let (mut frames, dir) = (frames(), scratch_dir());
    let mut lines = EXAMPLES.map(|(_, line, _)| line).to_vec();
    let (send, clear) = (frames[0].clone(), frames[10].packet().to_vec());
    for (frame, line) in [
        (send.cut(12), "RUD PDC=1>? PSN=74565 [SYN AR] [Cut off in the capture]"),
        (Frame::around(&clear, 0), "Control Clear PDC=1>9 PSN=6 [Bad CRC]"),
        (Frame::with_crc(&clear[..12], 0), "Control Clear PDC=1>9 PSN=0 [Malformed]"),
        (quoted_by_icmp(&send), "Destination unreachable (Port unreachable)"),
    ] {
        frames.push(frame);
        lines.push(line);
    }
    let capture = frame::write(dir.path(), &frames);
    let shown = tshark::output(&capture, "-T fields -e _ws.col.Info");
    assert_eq!(shown.lines().collect::<Vec<_>>(), lines);

    let quoted = tshark::fields(&capture).pop().unwrap();
    assert_eq!(quoted["pds.psn"], "74565");
    assert!(!quoted.contains_key(tshark::MALFORMED) && !quoted.contains_key("crc"), "{quoted:?}");
}

/// An error that ends in the SES header of the packet.
fn quoted_by_icmp(frame: &Frame) -> Frame {
    let icmp = bytes("4500004c 00000000 40010000 c0000202 c0000201 03030000 00000000");
    Frame::captured([&icmp, &frame.ip[..48]].concat())
}

#[test]
fn fields_that_our_parser_skips() {
    let dir = scratch_dir();
    let capture = frame::write(dir.path(), &frames());
    let mut checked = BTreeSet::new();
    for ((_, line, fields), shown) in EXAMPLES.iter().zip(tshark::fields(&capture)) {
        for (name, value) in fields.split(' ').map(|field| field.split_once('=').unwrap()) {
            assert_eq!(shown.get(name).map(String::as_str), Some(value), "{name} of {line}");
            checked.insert(name);
        }
    }
    let unchecked: Vec<_> = NOT_PARSED.split(' ').filter(|name| !checked.contains(name)).collect();
    assert!(unchecked.is_empty(), "{unchecked:?}");

    let details = tshark::output(&capture, "-O uet");
    assert!(details.contains("0x800000018000017f (PSN 11-17, 19, 42-43, 74)"), "{details}");
}
