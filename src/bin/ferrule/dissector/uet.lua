-- A Wireshark dissector for Ultra Ethernet Transport (UET) 1.0, printed by `ferrule dissector`.
-- SPDX-License-Identifier: MIT OR Apache-2.0
--
--   IP | UDP or entropy header | PDS | [SES | extension | payload] | CRC-32C
--   IP | UDP or entropy header | TSS | ciphertext | tag
--
-- It runs on Lua 5.2 to 5.4, so it uses neither the bitwise operators nor bit32.

local UDP_PORT, IP_PROTOCOL = 4793, 253
local CRC_LENGTH, TAG_LENGTH = 4, 16

local uet = Proto("uet", "Ultra Ethernet Transport")
uet.prefs.check_crc = Pref.bool("Check the CRC", false, "Long packets take ten times as long")

---- The names of values ---------------------------------------------------------------------------

local TSS, ACK, ACK_CCX, CONTROL, NACK_CCX = 1, 7, 9, 11, 12
local PDS_TYPES = {
	[1] = "TSS", [2] = "RUD", [3] = "ROD", [4] = "RUDI", [5] = "RUDI response", [6] = "UUD",
	[7] = "ACK", [8] = "ACK_CC", [9] = "ACK_CCX", [10] = "NACK", [11] = "Control",
	[12] = "NACK_CCX", [13] = "RUD_CC", [14] = "ROD_CC",
}

local NO_HEADER, SMALL_REQUEST, MEDIUM_REQUEST, STANDARD_REQUEST = 0, 1, 2, 3
local NEXT_HEADERS = {
	[0] = "None", [1] = "Small request", [2] = "Medium request", [3] = "Standard request",
	[4] = "Response", [5] = "Response with data", [6] = "Small response with data",
}

local CLEAR, CLEAR_REQUEST = 2, 3
local CONTROL_TYPES = {
	[0] = "No-op", [1] = "ACK request", [2] = "Clear", [3] = "Clear request", [4] = "Close",
	[5] = "Close request", [6] = "Probe", [7] = "Credit", [8] = "Credit request",
	[9] = "Negotiation",
}

local NSCC, CREDIT = 0, 1
local CC_TYPES = { [0] = "NSCC", [1] = "Receiver credit" }

local NACK_CODES = {
	[0x01] = "Trimmed", [0x02] = "Trimmed at the last hop", [0x03] = "ACK trimmed",
	[0x04] = "Out of PDCs", [0x05] = "Out of CC contexts", [0x06] = "Out of bitmaps",
	[0x07] = "Out of packet buffers", [0x08] = "Out of guaranteed responses",
	[0x09] = "Out of message state", [0x0a] = "Out of resources",
	[0x0b] = "PSN outside the window", [0x0d] = "Out of order", [0x0e] = "Unknown PDC",
	[0x0f] = "Header does not match the PDC", [0x10] = "Closing", [0x11] = "Closing in error",
	[0x12] = "PSN not received", [0x13] = "Stored response lost", [0x14] = "ACK held read data",
	[0x15] = "Invalid SYN", [0x16] = "RUD and ROD mismatch", [0x17] = "New start PSN",
	[0x18] = "Received, no result yet", [0x19] = "Unexpected event", [0x1a] = "Loss inferred",
	[0xfd] = "Experimental", [0xfe] = "Experimental", [0xff] = "Experimental and fatal",
}

local NO_OP, READY_TO_RESTART = 0x00, 0x0c
local OPCODES = {
	[0x00] = "No-op", [0x01] = "Write", [0x02] = "Read", [0x03] = "Atomic",
	[0x04] = "Fetching atomic", [0x05] = "Send", [0x06] = "Rendezvous send",
	[0x07] = "Datagram send", [0x08] = "Deferrable send", [0x09] = "Tagged send",
	[0x0a] = "Tagged rendezvous send", [0x0b] = "Deferrable tagged send",
	[0x0c] = "Ready to restart", [0x0d] = "Tagged atomic", [0x0e] = "Tagged fetching atomic",
	[0x0f] = "Abort", [0x10] = "Sync write", [0x11] = "Sync atomic",
	[0x30] = "Ferrule holder query", [0x31] = "Ferrule forwarded request",
}
local IS_ATOMIC = { [0x03] = true, [0x04] = true, [0x0d] = true, [0x0e] = true }
local IS_RENDEZVOUS = { [0x06] = true, [0x0a] = true }
local IS_DEFERRABLE = { [0x08] = true, [0x0b] = true }

-- The key of the no-op with which Ferrule opens a PDC.
local FERRULE_KEY = UInt64.fromhex("46657272756c6501")

local OVERFLOW = 1
local LISTS = { [0] = "Expected", [1] = "Overflow" }

local NO_RESULT_YET = 3
local RESPONSE_OPCODES = {
	[0] = "Default response", [1] = "Response", [2] = "Response with data", [3] = "No result yet",
}

local OK = 0x01
local RETURN_CODES = {
	[0x00] = "No status", [0x01] = "OK", [0x02] = "Wrong generation", [0x03] = "Disabled",
	[0x04] = "Disabled with generation", [0x05] = "No match", [0x06] = "Unsupported operation",
	[0x07] = "Unsupported size", [0x08] = "Invalid translation context",
	[0x09] = "Translation not permitted", [0x0a] = "ATS error", [0x0b] = "No translation",
	[0x0c] = "Out of range", [0x0d] = "Poisoned", [0x0e] = "Host access failed",
	[0x0f] = "Unsupported atomic operation", [0x10] = "Unsupported atomic datatype",
	[0x11] = "Unsupported atomic size", [0x12] = "Unaligned atomic", [0x13] = "NaN",
	[0x14] = "Underflow", [0x15] = "Overflow", [0x16] = "Inexact",
	[0x17] = "Permission violation", [0x18] = "Operation violation",
	[0x19] = "Bad resource index", [0x1a] = "Bad PIDonFEP", [0x1b] = "Bad JobID",
	[0x1c] = "Bad key", [0x1d] = "Bad address", [0x1e] = "Cancelled", [0x1f] = "Undeliverable",
	[0x20] = "Uncorrectable", [0x21] = "Uncorrectable but transient", [0x22] = "Too long",
	[0x23] = "Initiator error", [0x24] = "Dropped",
}

local FIRST_SWAP, LAST_SWAP = 0x0d, 0x13
local ATOMIC_OPERATIONS = {
	[0x00] = "Minimum", [0x01] = "Maximum", [0x02] = "Sum", [0x03] = "Difference",
	[0x04] = "Product", [0x05] = "Logical or", [0x06] = "Logical and", [0x07] = "Bitwise or",
	[0x08] = "Bitwise and", [0x09] = "Logical xor", [0x0a] = "Bitwise xor", [0x0b] = "Read",
	[0x0c] = "Write", [0x0d] = "Swap if equal", [0x0e] = "Swap if not equal",
	[0x0f] = "Swap if less or equal", [0x10] = "Swap if less",
	[0x11] = "Swap if greater or equal", [0x12] = "Swap if greater", [0x13] = "Masked swap",
	[0x14] = "Invalidate",
}

local DATATYPES = {
	[0x00] = "int8", [0x01] = "uint8", [0x02] = "int16", [0x03] = "uint16", [0x04] = "int32",
	[0x05] = "uint32", [0x06] = "int64", [0x07] = "uint64", [0x08] = "int128", [0x09] = "uint128",
	[0x0a] = "float", [0x0b] = "double", [0x0c] = "float complex", [0x0d] = "double complex",
	[0x0e] = "long double", [0x0f] = "long double complex", [0x10] = "bf16", [0x11] = "fp16",
}

---- Fields ----------------------------------------------------------------------------------------

-- By its name after "uet.", each field's ProtoField, its size in bytes and how to read its value.
local fields = {}
local registered = {}

local function define(name, proto_field, size, read)
	fields[name] = { proto_field = proto_field, size = size, read = read }
	registered[#registered + 1] = proto_field
end

local UNSIGNED = { ProtoField.uint8, ProtoField.uint16, ProtoField.uint24, ProtoField.uint32 }

-- `size` bytes, or their bits `high` to `low`. `display` is a base, or a table of names.
local function unsigned(name, label, size, display, high, low)
	local names = type(display) == "table" and display or nil
	local radix = not names and display or base.DEC
	if size > 4 then
		local proto_field = ProtoField.uint64("uet." .. name, label, radix)
		return define(name, proto_field, size, function(range) return range:uint64() end)
	end
	local mask = high and math.floor(2 ^ (high + 1) - 2 ^ low)
	local proto_field = UNSIGNED[size]("uet." .. name, label, radix, names, mask)
	define(name, proto_field, size, function(range)
		return high and math.floor(range:uint() % 2 ^ (high + 1) / 2 ^ low) or range:uint()
	end)
end

local function psn_offset(name, label)
	define(name, ProtoField.int16("uet." .. name, label), 2, function(range) return range:int() end)
end

local function flag(name, label, mask)
	local proto_field = ProtoField.bool("uet." .. name, label, 8, { "Set", "Not set" }, mask)
	define(name, proto_field, 1, function(range) return range:uint() % (2 * mask) >= mask end)
end

local function bytes(name, label, size)
	define(name, ProtoField.bytes("uet." .. name, label), size, function() return true end)
end

-- A header, or a fact that has no value.
local function mark(name, label)
	define(name, ProtoField.none("uet." .. name, label))
end

unsigned("entropy", "Entropy", 2, base.HEX)
bytes("payload", "Payload")
unsigned("payload_length", "Payload length", 4)
unsigned("crc", "CRC", CRC_LENGTH, base.HEX)
unsigned("crc.status", "CRC status", 1, { [0] = "Bad", [1] = "Good" })

mark("tss", "Transport Security Sublayer")
flag("tss.sp", "SSI present", 0x04)
unsigned("tss.an", "Association number", 1, base.DEC, 0, 0)
unsigned("tss.sdi", "Secure domain (SDI)", 3)
unsigned("tss.ssi", "Source (SSI)", 4)
unsigned("tss.epoch", "Epoch", 2)
unsigned("tss.counter", "Counter", 6, base.HEX)
bytes("tss.ciphertext", "Ciphertext")
bytes("tss.tag", "Tag", TAG_LENGTH)

mark("pds", "Packet Delivery Sublayer")
unsigned("pds.type", "Type", 1, PDS_TYPES, 7, 3)
unsigned("pds.next_header", "Next header", 2, NEXT_HEADERS, 10, 7)
unsigned("pds.control", "Control type", 2, CONTROL_TYPES, 10, 7)
flag("pds.has_expected_psn", "Expected PSN present", 0x40)
flag("pds.m", "ECN marked", 0x20)
flag("pds.rod", "ROD", 0x20)
flag("pds.retx", "Retransmission", 0x10)
flag("pds.ar", "ACK requested", 0x08)
flag("pds.probe", "Answers a probe", 0x08)
flag("pds.nt", "Refers to a RUDI packet", 0x08)
flag("pds.syn", "SYN", 0x04)
flag("pds.close_requested", "Close requested", 0x04)
flag("pds.clear_requested", "Clear requested", 0x02)
unsigned("pds.psn", "PSN", 4)
unsigned("pds.packet_id", "Packet id", 4)
psn_offset("pds.clear_psn_offset", "CLEAR_PSN offset")
unsigned("pds.clear_psn", "CLEAR_PSN", 4)
psn_offset("pds.ack_psn_offset", "ACK_PSN offset")
unsigned("pds.ack_psn", "ACK_PSN", 4)
unsigned("pds.cack_psn", "CACK_PSN", 4)
unsigned("pds.expected_psn", "Expected start PSN", 4)
unsigned("pds.spdcid", "Source PDC", 2)
unsigned("pds.dpdcid", "Destination PDC", 2)
unsigned("pds.pdc_info", "PDC info", 2, base.HEX, 15, 12)
unsigned("pds.start_psn_offset", "Offset from the start PSN", 2, base.DEC, 11, 0)
unsigned("pds.start_psn", "Start PSN", 4)
unsigned("pds.probe_opaque", "Probe's opaque value", 2, base.HEX)
unsigned("pds.nack_code", "NACK code", 1, NACK_CODES)
unsigned("pds.vendor_code", "Vendor code", 1, base.HEX)
unsigned("pds.payload", "Payload", 4)
unsigned("pds.ccc_id", "CC context", 1)
unsigned("pds.credit_target", "Credit target", 3)
unsigned("pds.cc_type", "CC type", 1, CC_TYPES, 7, 4)
unsigned("pds.ccx_type", "Extended CC type", 1, base.DEC, 7, 4)
flag("pds.ferrule", "The target is Ferrule", 0x01)
unsigned("pds.mpr", "Receive window, in units of 128 PSNs", 1)
psn_offset("pds.sack_psn_offset", "SACK_PSN offset")
unsigned("pds.sack_psn", "SACK_PSN", 4)
unsigned("pds.sack_bitmap", "SACK bitmap", 8, base.HEX)
unsigned("pds.service_time", "Service time, in units of 128 ns", 2)
flag("pds.restore_cwnd", "Restore the window", 0x80)
unsigned("pds.rcv_cwnd_pend", "Window penalty", 1, base.DEC, 6, 0)
unsigned("pds.rcvd_bytes", "Received, in units of 256 bytes", 3)
unsigned("pds.credit", "Credit", 3)
unsigned("pds.ooo_count", "Packets out of order", 2)
bytes("pds.cc_state", "CC state")

mark("ses", "Semantic Sublayer")
unsigned("ses.opcode", "Opcode", 1, OPCODES, 5, 0)
unsigned("ses.version", "Version", 1, base.DEC, 7, 6)
flag("ses.dc", "Delivery complete", 0x20)
flag("ses.ie", "Initiator error", 0x10)
flag("ses.rel", "Relative addressing", 0x08)
flag("ses.hd", "Header data present", 0x04)
flag("ses.eom", "End of message", 0x02)
flag("ses.som", "Start of message", 0x01)
unsigned("ses.message_id", "Message id", 2)
unsigned("ses.generation", "Generation", 1)
unsigned("ses.job_id", "JobID", 3)
unsigned("ses.pid_on_fep", "PIDonFEP", 2, base.DEC, 11, 0)
unsigned("ses.resource_index", "Resource index", 2, base.DEC, 11, 0)
unsigned("ses.buffer_offset", "Buffer offset", 8, base.HEX)
unsigned("ses.initiator_token", "Initiator's token", 4)
unsigned("ses.target_token", "Target's token", 4)
unsigned("ses.initiator", "Initiator", 4)
unsigned("ses.key", "Memory key or match bits", 8, base.HEX)
mark("ses.ferrule", "The initiator is Ferrule")
unsigned("ses.header_data", "Header data", 8, base.HEX)
unsigned("ses.payload_length", "Payload length", 2, base.DEC, 13, 0)
unsigned("ses.message_offset", "Message offset", 4)
unsigned("ses.request_length", "Request length", 4)
unsigned("ses.list", "List", 1, LISTS, 7, 6)
unsigned("ses.response_opcode", "Opcode", 1, RESPONSE_OPCODES, 5, 0)
unsigned("ses.return_code", "Return code", 1, RETURN_CODES, 5, 0)
unsigned("ses.response_id", "Response's message id", 2)
unsigned("ses.modified_length", "Modified length", 4)
unsigned("ses.request_psn", "Request's PSN", 4)

mark("atomic", "Atomic extension")
unsigned("atomic.operation", "Operation", 1, ATOMIC_OPERATIONS)
unsigned("atomic.datatype", "Datatype", 1, DATATYPES)
unsigned("atomic.control", "Control", 1, base.HEX)
bytes("atomic.compare", "Compare", 16)
bytes("atomic.swap", "Swap", 16)

mark("rendezvous", "Rendezvous extension")
unsigned("rendezvous.eager_length", "Eager length", 4)
unsigned("rendezvous.generation", "Generation", 1)
unsigned("rendezvous.pid_on_fep", "PIDonFEP", 3, base.DEC, 23, 12)
unsigned("rendezvous.resource_index", "Resource index", 3, base.DEC, 11, 0)
unsigned("rendezvous.offset", "Offset", 8, base.HEX)
unsigned("rendezvous.key", "Memory key", 8, base.HEX)

uet.fields = registered

local function problem(name, text, group, severity)
	return ProtoExpert.new("uet." .. name, text, expert.group[group], expert.severity[severity])
end

local TOO_SHORT = problem("too_short", "The packet ends inside a header", "MALFORMED", "ERROR")
local UNKNOWN = problem("unknown", "Unknown type of header", "UNDECODED", "WARN")
local BAD_CRC = problem("crc.bad", "Bad CRC", "CHECKSUM", "ERROR")
local NACKED = problem("nack", "Negative acknowledgement", "SEQUENCE", "NOTE")
local REFUSED = problem("refused", "The request was refused", "RESPONSE_CODE", "NOTE")
uet.experts = { TOO_SHORT, UNKNOWN, BAD_CRC, NACKED, REFUSED }

---- Reading a packet ------------------------------------------------------------------------------

-- A packet being read. Offsets count from the start of its current header.
--   start, next  where that header starts and ends
--   length       where the packet ends on the wire, less its trailer once that is known
--   trailer      the trailer's field, if the packet has one
--   values       the value of each field shown so far, by name
local Packet = {}
Packet.__index = Packet

-- Raised to stop reading: at a field that the capture or the packet lacks, or an unknown header.
local CUT_OFF, ENDS_EARLY, NOT_UNDERSTOOD = {}, {}, {}

function Packet.new(tvb, root)
	local packet = { tvb = tvb, root = root, tree = root, values = {}, start = 0, next = 0 }
	packet.length = tvb:reported_len()
	return setmetatable(packet, Packet)
end

function Packet:range(offset, size)
	local stop = self.start + offset + size
	if stop > self.length then error(ENDS_EARLY) end
	if stop > self.tvb:len() then error(CUT_OFF) end
	return self.tvb(self.start + offset, size)
end

-- As much of `size` bytes as the packet and the capture have, or nil if that is nothing.
function Packet:available(start, size)
	size = math.min(start + size, self.length, self.tvb:len()) - start
	return size > 0 and self.tvb(start, size) or nil
end

-- Moves on to the next header.
function Packet:begin(name, size)
	self.start = self.next
	self.tree = self.root:add(fields[name].proto_field, self:range(0, 1))
	self:resize(size)
end

function Packet:resize(size)
	self.next = self.start + size
	self.tree:set_len(self:available(self.start, size):len())
end

function Packet:peek(name, offset)
	return fields[name].read(self:range(offset, fields[name].size))
end

-- Adds a field to the tree. Returns its value and its item.
function Packet:show(name, offset, size)
	local field = fields[name]
	local range = self:range(offset, size or field.size)
	self.values[name] = field.read(range)
	return self.values[name], self.tree:add(field.proto_field, range)
end

function Packet:show_all(offset, ...)
	for _, name in ipairs({ ... }) do self:show(name, offset) end
end

-- Adds a field that is worked out from others.
function Packet:derive(name, value)
	self.values[name] = value
	self.tree:add(fields[name].proto_field, value):set_generated()
end

function Packet:derive_psn(name, psn, offset)
	self:derive(name, (psn + offset) % 0x100000000)
end

-- Shows what is left after the last header.
function Packet:show_rest(name)
	if self.next > self.length then error(ENDS_EARLY) end
	local size = self.length - self.next
	local range = self:available(self.next, size)
	self.tree = self.root
	if range then self.root:add(fields[name].proto_field, range) end
	if size > 0 then self:derive("payload_length", size) end
end

---- PDS -------------------------------------------------------------------------------------------

-- The ids in a request or a control packet, which may have the SYN word in place of the second.
local function pdc_ids(packet)
	packet:show("pds.spdcid", 8)
	if not packet.values["pds.syn"] then return packet:show("pds.dpdcid", 10) end
	packet:show("pds.pdc_info", 10)
	local offset = packet:show("pds.start_psn_offset", 10)
	packet:derive_psn("pds.start_psn", packet.values["pds.psn"], -offset)
end

local function pds_request(packet)
	packet:show_all(1, "pds.retx", "pds.ar", "pds.syn")
	local offset = packet:show("pds.clear_psn_offset", 2)
	packet:derive_psn("pds.clear_psn", packet:peek("pds.psn", 4), offset)
	packet:show("pds.psn", 4)
	pdc_ids(packet)
end

local function pds_request_with_cc(packet)
	pds_request(packet)
	packet:show("pds.ccc_id", 12)
	packet:show("pds.credit_target", 13)
end

local function rudi(packet)
	packet:show_all(1, "pds.m", "pds.retx")
	packet:show("pds.packet_id", 4)
end

-- The PSNs that a SACK bitmap names, such as "7-9, 12".
local function sacked_psns(range, first)
	local runs, from = {}, nil
	local bits = range:range(4, 4):uint()
	for i = 0, 64 do
		if i == 32 then bits = range:range(0, 4):uint() end
		if bits % 2 == 1 then
			from = from or i
		elseif from then
			local low, high = (first + from) % 0x100000000, (first + i - 1) % 0x100000000
			runs[#runs + 1] = string.format(low == high and "%d" or "%d-%d", low, high)
			from = nil
		end
		bits = math.floor(bits / 2)
	end
	return table.concat(runs, ", ")
end

-- What ACK_CC and ACK_CCX add to an ACK.
local function ack_state(packet)
	local is_extended = packet.values["pds.type"] == ACK_CCX
	local cc_type = packet:show(is_extended and "pds.ccx_type" or "pds.cc_type", 12)
	packet:show("pds.ferrule", 12)
	packet:show("pds.mpr", 13)
	local offset = packet:show("pds.sack_psn_offset", 14)
	packet:derive_psn("pds.sack_psn", packet.values["pds.cack_psn"], offset)
	local _, bitmap = packet:show("pds.sack_bitmap", 16)
	local psns = sacked_psns(packet:range(16, 8), packet.values["pds.sack_psn"])
	if psns ~= "" then bitmap:append_text(" (PSN " .. psns .. ")") end

	if is_extended or not CC_TYPES[cc_type] then
		return packet:show("pds.cc_state", 24, is_extended and 16 or 8)
	elseif cc_type == NSCC then
		packet:show("pds.service_time", 24)
		packet:show_all(26, "pds.restore_cwnd", "pds.rcv_cwnd_pend")
		packet:show("pds.rcvd_bytes", 27)
	elseif cc_type == CREDIT then
		packet:show("pds.credit", 24)
	end
	packet:show("pds.ooo_count", 30)
end

local function ack(packet)
	local values = packet.values
	if values["pds.type"] == ACK then packet:show("pds.has_expected_psn", 1) end
	packet:show_all(1, "pds.m", "pds.retx", "pds.probe")
	packet:show_all(1, "pds.close_requested", "pds.clear_requested")
	if values["pds.probe"] then
		packet:show("pds.probe_opaque", 2)
	else
		local offset = packet:show("pds.ack_psn_offset", 2)
		packet:derive_psn("pds.ack_psn", packet:peek("pds.cack_psn", 4), offset)
	end
	packet:show("pds.cack_psn", 4)
	packet:show("pds.spdcid", 8)
	packet:show("pds.dpdcid", 10)
	if values["pds.type"] ~= ACK then
		ack_state(packet)
	elseif values["pds.has_expected_psn"] then
		packet:resize(16)
		packet:show("pds.expected_psn", 12)
	end
end

local function nack(packet)
	packet:show_all(1, "pds.m", "pds.retx", "pds.nt")
	local _, code = packet:show("pds.nack_code", 2)
	code:add_proto_expert_info(NACKED)
	packet:show("pds.vendor_code", 3)
	packet:show(packet.values["pds.nt"] and "pds.packet_id" or "pds.psn", 4)
	packet:show("pds.spdcid", 8)
	packet:show("pds.dpdcid", 10)
	packet:show("pds.payload", 12)
	if packet.values["pds.type"] == NACK_CCX then packet:show("pds.cc_state", 16, 16) end
end

local function control(packet)
	packet:show_all(1, "pds.rod", "pds.retx", "pds.ar", "pds.syn")
	packet:show("pds.probe_opaque", 2)
	packet:show("pds.psn", 4)
	pdc_ids(packet)
	local payload, kind = packet:show("pds.payload", 12), packet.values["pds.control"]
	if kind == CLEAR or kind == CLEAR_REQUEST then packet:derive("pds.clear_psn", payload) end
end

-- By type: the header's size, what reads it after its type, and whether SES cannot follow.
local PDS_HEADERS = {
	[2] = { size = 12, read = pds_request },
	[3] = { size = 12, read = pds_request },
	[4] = { size = 8, read = rudi },
	[5] = { size = 8, read = rudi },
	[6] = { size = 4, read = function() end },
	[7] = { size = 12, read = ack },
	[8] = { size = 32, read = ack },
	[9] = { size = 40, read = ack },
	[10] = { size = 16, read = nack, is_last = true },
	[11] = { size = 16, read = control, is_last = true },
	[12] = { size = 32, read = nack, is_last = true },
	[13] = { size = 16, read = pds_request_with_cc },
	[14] = { size = 16, read = pds_request_with_cc },
}

-- Returns the next header.
local function pds(packet)
	packet:begin("pds", 1)
	local kind = packet:show("pds.type", 0)
	local header = PDS_HEADERS[kind] or error(NOT_UNDERSTOOD)
	packet:resize(header.size)
	if kind == CONTROL then packet:show("pds.control", 0) end
	local next_header = header.is_last and NO_HEADER or packet:show("pds.next_header", 0)
	header.read(packet)
	return next_header
end

---- SES -------------------------------------------------------------------------------------------

local function atomic_extension(packet)
	packet:begin("atomic", 4)
	local operation = packet:show("atomic.operation", 0)
	packet:show("atomic.datatype", 1)
	packet:show("atomic.control", 2)
	if operation >= FIRST_SWAP and operation <= LAST_SWAP and packet.length - packet.next == 32 then
		packet:resize(36)
		packet:show("atomic.compare", 4)
		packet:show("atomic.swap", 20)
	end
end

local function rendezvous_extension(packet)
	packet:begin("rendezvous", 24)
	packet:show("rendezvous.eager_length", 0)
	packet:show("rendezvous.generation", 4)
	packet:show_all(5, "rendezvous.pid_on_fep", "rendezvous.resource_index")
	packet:show("rendezvous.offset", 8)
	packet:show("rendezvous.key", 16)
end

local function version(packet)
	if packet:show("ses.version", 1) ~= 0 then error(NOT_UNDERSTOOD) end
end

local function tokens(packet, offset)
	packet:show("ses.initiator_token", offset)
	packet:show("ses.target_token", offset + 4)
end

-- Bytes 20 to 31, of a medium or a standard request.
local function initiator_and_key(packet, opcode)
	packet:show("ses.initiator", 20)
	if opcode == READY_TO_RESTART then return tokens(packet, 24) end
	if packet:show("ses.key", 24) == FERRULE_KEY and opcode == NO_OP then
		packet.values["ses.ferrule"] = true
		packet.tree:add(fields["ses.ferrule"].proto_field, packet:range(24, 8)):set_generated()
	end
end

-- Bytes 32 to 43, of a standard request.
local function position_and_length(packet)
	if not packet.values["ses.som"] then
		packet:show("ses.payload_length", 34)
		packet:show("ses.message_offset", 36)
	elseif packet.values["ses.hd"] then
		packet:show("ses.header_data", 32)
	end
	packet:show("ses.request_length", 40)
end

local function ses_request(packet, form)
	local opcode = packet:show("ses.opcode", 0)
	version(packet)
	packet:show_all(1, "ses.dc", "ses.ie", "ses.rel")
	if form ~= SMALL_REQUEST then packet:show("ses.hd", 1) end
	packet:show_all(1, "ses.eom", "ses.som")
	packet:show(form == STANDARD_REQUEST and "ses.message_id" or "ses.payload_length", 2)
	packet:show("ses.generation", 4)
	packet:show("ses.job_id", 5)
	packet:show("ses.pid_on_fep", 8)
	packet:show("ses.resource_index", 10)
	if form == MEDIUM_REQUEST and packet.values["ses.hd"] then
		packet:show("ses.header_data", 12)
	elseif IS_DEFERRABLE[opcode] then
		tokens(packet, 12)
	else
		packet:show("ses.buffer_offset", 12)
	end
	if form ~= SMALL_REQUEST then initiator_and_key(packet, opcode) end
	if form == STANDARD_REQUEST then position_and_length(packet) end
	if IS_ATOMIC[opcode] then atomic_extension(packet) end
	if IS_RENDEZVOUS[opcode] then rendezvous_extension(packet) end
end

-- The two bytes that open every response.
local function outcome(packet)
	packet:show_all(0, "ses.list", "ses.response_opcode")
	version(packet)
	local code, item = packet:show("ses.return_code", 1)
	if code > OK then item:add_proto_expert_info(REFUSED) end
end

local function response(packet)
	outcome(packet)
	packet:show("ses.message_id", 2)
	packet:show("ses.generation", 4)
	packet:show("ses.job_id", 5)
	packet:show("ses.modified_length", 8)
end

local function response_with_data(packet)
	outcome(packet)
	packet:show("ses.response_id", 2)
	packet:show("ses.job_id", 5)
	packet:show("ses.message_id", 8)
	packet:show("ses.payload_length", 10)
	packet:show("ses.modified_length", 12)
	packet:show("ses.message_offset", 16)
end

local function small_response_with_data(packet)
	outcome(packet)
	packet:show("ses.payload_length", 2)
	packet:show("ses.job_id", 5)
	packet:show("ses.request_psn", 8)
end

-- By next header.
local SES_HEADERS = {
	[1] = { size = 20, read = ses_request },
	[2] = { size = 32, read = ses_request },
	[3] = { size = 44, read = ses_request },
	[4] = { size = 12, read = response },
	[5] = { size = 20, read = response_with_data },
	[6] = { size = 12, read = small_response_with_data },
}

local function ses(packet, form)
	local header = SES_HEADERS[form] or error(NOT_UNDERSTOOD)
	packet:begin("ses", header.size)
	header.read(packet, form)
end

---- TSS -------------------------------------------------------------------------------------------

local function tss(packet)
	packet:begin("tss", 12)
	packet:show("pds.type", 0)
	local at = packet:show("tss.sp", 0) and 8 or 4
	packet:resize(at + 8)
	packet:show("tss.an", 0)
	packet:show("tss.sdi", 1)
	if packet.values["tss.sp"] then packet:show("tss.ssi", 4) end
	packet:show("tss.epoch", at)
	packet:show("tss.counter", at + 2)
end

---- The CRC ---------------------------------------------------------------------------------------

local band, bxor, rshift = bit.band, bit.bxor, bit.rshift

local CRC_TABLE = {}
for byte = 0, 255 do
	local crc = byte
	for _ = 1, 8 do crc = bxor(rshift(crc, 1), band(crc, 1) * 0x82f63b78) end
	CRC_TABLE[byte] = crc
end

local function crc32c(text)
	local crc, byte = 0xffffffff, string.byte
	for i = 1, #text do
		crc = bxor(rshift(crc, 8), CRC_TABLE[band(bxor(crc, byte(text, i)), 0xff)])
	end
	return bit.bnot(crc) % 0x100000000
end

local SOURCES = { Field.new("ip.src"), Field.new("ipv6.src") }

-- Both addresses of the innermost IP header, or nil if there is none.
local function addresses()
	local inner
	for _, extractor in ipairs(SOURCES) do
		for _, source in ipairs({ extractor() }) do
			if not inner or source.offset > inner.offset then inner = source end
		end
	end
	return inner and inner.source:raw(inner.offset, 2 * inner.len)
end

-- The CRC runs from the IP source address to the trailer, with UDP's checksum taken as 0.
local function check_crc(packet, pinfo, is_udp)
	local before = addresses()
	if not before then return end
	if is_udp then
		local length = 8 + packet.tvb:len()
		before = before .. Struct.pack(">I2I2I2I2", pinfo.src_port, pinfo.dst_port, length, 0)
	end
	local wanted = crc32c(before .. packet.tvb:raw(0, packet.start))
	local is_good = wanted == packet.values["crc"]
	packet:derive("crc.status", is_good and 1 or 0)
	if not is_good then
		packet.root:add_proto_expert_info(BAD_CRC, string.format("Bad CRC, not 0x%08x", wanted))
	end
end

---- The Info column -------------------------------------------------------------------------------

local function name_in(names, value)
	return value and (names[value] or string.format("Unknown (0x%02x)", value))
end

-- Words about a packet's values, in the order of the calls. What the packet lacks is left out.
local Line = {}
Line.__index = Line

function Line.new(values)
	return setmetatable({ values = values }, Line)
end

function Line:word(word)
	if word then self[#self + 1] = word end
end

function Line:name(names, field)
	self:word(name_in(names, self.values[field]))
end

function Line:number(label, field)
	self:word(self.values[field] and string.format("%s=%d", label, self.values[field]))
end

function Line:wide_number(label, field)
	local value = self.values[field]
	self:word(value and label .. "=0x" .. value:tohex():match("^0*(.+)$"))
end

-- Takes a label and a field for each flag.
function Line:flags(...)
	local flags, set = { ... }, {}
	for i = 1, #flags, 2 do
		if self.values[flags[i + 1]] then set[#set + 1] = flags[i] end
	end
	self:word(#set > 0 and "[" .. table.concat(set, " ") .. "]")
end

local function describe_pds(values)
	local line = Line.new(values)
	line:name(PDS_TYPES, "pds.type")
	line:name(CONTROL_TYPES, "pds.control")
	line:name(NACK_CODES, "pds.nack_code")
	line:number("SDI", "tss.sdi")
	line:number("SSI", "tss.ssi")
	line:number("Epoch", "tss.epoch")
	line:wide_number("Counter", "tss.counter")
	if values["pds.spdcid"] then
		local to = values["pds.dpdcid"] and string.format("%d", values["pds.dpdcid"]) or "?"
		line:word(string.format("PDC=%d>%s", values["pds.spdcid"], to))
	end
	local is_clear = values["pds.control"] and values["pds.clear_psn"]
	line:number("PSN", is_clear and "pds.clear_psn" or "pds.psn")
	line:number("PSN", "pds.ack_psn")
	line:number("CACK", "pds.cack_psn")
	line:number("Packet", "pds.packet_id")
	line:flags("SYN", "pds.syn", "AR", "pds.ar", "RETX", "pds.retx", "ECN", "pds.m",
		"PROBE", "pds.probe", "CLEAR", "pds.clear_requested", "CLOSE", "pds.close_requested")
	return table.concat(line, " ")
end

local function describe_ses(values)
	local line = Line.new(values)
	line:name(OPCODES, "ses.opcode")
	line:word(values["ses.ferrule"] and "from Ferrule")
	line:name(ATOMIC_OPERATIONS, "atomic.operation")
	line:name(DATATYPES, "atomic.datatype")
	if values["ses.response_opcode"] == NO_RESULT_YET then
		line:name(RESPONSE_OPCODES, "ses.response_opcode")
	else
		line:name(RETURN_CODES, "ses.return_code")
	end
	line:word(values["ses.list"] == OVERFLOW and "(overflow)")
	line:number("Msg", "ses.message_id")
	line:number("PID", "ses.pid_on_fep")
	line:number("Index", "ses.resource_index")
	line:number("Offset", "ses.message_offset")
	line:number("Total", "ses.request_length")
	line:wide_number("Imm", "ses.header_data")
	return table.concat(line, " ")
end

local function describe(values, remark)
	local ses_part = describe_ses(values)
	local line = Line.new(values)
	line:word(describe_pds(values) .. (ses_part ~= "" and ", " .. ses_part or ""))
	line:number("Len", "payload_length")
	line:word(remark)
	line:word(values["crc.status"] == 0 and "[Bad CRC]")
	return table.concat(line, " ")
end

---- The dissector ---------------------------------------------------------------------------------

local function headers_and_payload(packet, pinfo, is_udp)
	if is_udp then
		packet:derive("entropy", pinfo.src_port)
	else
		packet:show("entropy", 0)
		packet.next = 4
	end
	local is_encrypted = packet:peek("pds.type", packet.next) == TSS
	-- An ICMP error quotes only the start of a packet.
	if not pinfo.in_error_pkt then
		packet.trailer = is_encrypted and "tss.tag" or "crc"
		packet.length = packet.length - fields[packet.trailer].size
	end
	if is_encrypted then
		tss(packet)
		return packet:show_rest("tss.ciphertext")
	end
	local next_header = pds(packet)
	if next_header ~= NO_HEADER then ses(packet, next_header) end
	packet:show_rest("payload")
end

local function trailer(packet, pinfo, is_udp)
	packet.tree, packet.start, packet.length = packet.root, packet.length, packet.tvb:len()
	packet:show(packet.trailer, 0)
	if packet.trailer == "crc" and uet.prefs.check_crc then check_crc(packet, pinfo, is_udp) end
end

function uet.dissector(tvb, pinfo, tree)
	-- Either a port has led here or an IP protocol, also after "Decode As".
	local is_udp = pinfo.match_uint == pinfo.dst_port or pinfo.match_uint == pinfo.src_port
	local packet = Packet.new(tvb, tree:add(uet, tvb()))
	local is_whole, stop = pcall(headers_and_payload, packet, pinfo, is_udp)
	local remark
	if stop == NOT_UNDERSTOOD then
		packet.tree:add_proto_expert_info(UNKNOWN)
		remark = "[Unknown header]"
	elseif stop == ENDS_EARLY and not pinfo.in_error_pkt then
		packet.tree:add_proto_expert_info(TOO_SHORT)
		remark = "[Malformed]"
	elseif not is_whole and stop ~= ENDS_EARLY and stop ~= CUT_OFF then
		error(stop, 0)
	end
	if tvb:len() < tvb:reported_len() then
		remark = remark or "[Cut off in the capture]"
	elseif packet.trailer and packet.length > 0 then
		trailer(packet, pinfo, is_udp)
	end
	pinfo.cols.protocol = "UET"
	pinfo.cols.info = describe(packet.values, remark)
end

DissectorTable.get("udp.port"):add(UDP_PORT, uet)
DissectorTable.get("ip.proto"):add(IP_PROTOCOL, uet)
