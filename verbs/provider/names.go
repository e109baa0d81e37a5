//go:build linux

package provider

import "fmt"

// name returns names[v], or the number if it has no name.
func name[T ~uint8 | ~uint32](v T, names ...string) string {
	if uint64(v) < uint64(len(names)) && names[v] != "" {
		return names[v]
	}
	return fmt.Sprintf("unknown(%d)", uint32(v))
}

func (o Opcode) String() string {
	return name(o, "write", "write with immediate", "send", "send with immediate", "read", "compare and swap", "fetch and add")
}

func (o WCOp) String() string {
	switch o {
	case WCRecv:
		return "receive"
	case WCRecvImm:
		return "receive of write with immediate"
	default:
		return name(o, "send", "write", "read", "compare and swap", "fetch and add")
	}
}

func (t GIDType) String() string   { return name(t, "InfiniBand", "RoCE v1", "RoCE v2") }
func (l LinkLayer) String() string { return name(l, "", "InfiniBand", "Ethernet") }
func (m MTU) String() string       { return name(m, "", "256", "512", "1024", "2048", "4096") }
func (t QPType) String() string    { return name(t, "", "", "RC", "UC", "UD") }
func (s QPState) String() string   { return name(s, "RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR") }

func (s PortState) String() string {
	return name(s, "", "down", "init", "armed", "active", "active (deferred)")
}

func (k EventKind) String() string {
	return name(k, "CQ error", "QP fatal error", "QP request error", "QP access error", "communication established",
		"send queue drained", "path migrated", "path migration error", "device fatal error", "port active", "port error",
		"LID change", "P_Key change", "subnet manager change", "SRQ error", "SRQ limit reached", "last WQE reached",
		"client reregister", "GID table change")
}
