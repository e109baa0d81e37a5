package sim

import (
	"testing"

	"github.com/ringlane/ringlane/internal/testing/explore"
)

// The numbers are those of the rules in docs/protocol.md.
func TestEveryRuleIsNeeded(t *testing.T) {
	t.Setenv(seedsVariable, "1-20000")
	var mutants []explore.Mutant
	for _, m := range [][4]string{
		{"1 the peer is ready first", "write.go", " && l.PeerReady() {", " {"},
		{"1 the record goes before the next cut", "write.go", "if len(out.record) > 0 {\n\t\t\treturn s.writeSocket(nil, nil)", "if false {\n\t\t\treturn s.writeSocket(nil, nil)"},
		{"1 the cut counts resent bytes", "outbound.go", "s.out.put += uint64(len(owed))", ""},
		{"2 the reader looks for a cut after each read", "inbound.go", "if in.stop.Load()&stopChanged != 0 || len(in.legs) > 0 && !in.legs[0].known {", "if false {"},
		{"2 the reader stops at the cut", "inbound.go", "room = p[:min(uint64(len(p)), g.socket-in.taken)]", ""},
		{"3 a resend starts at the last credit", "outbound.go", "case delivered && l.shared == nil:", "case l.shared == nil:"},
		{"3 a write sees that its lane has ended", "write.go", "l.shared != nil && s.out.awaitsLane()", "false"},
		{"4 no record after an unconfirmed cut", "outbound.go", "if cutConfirmed {", "if true {"},
		{"4 an unconfirmed cut is resent though its marker was delivered", "outbound.go", "case !cutConfirmed:", "case !cutConfirmed && !delivered:"},
		{"5 a record after a confirmed cut", "outbound.go", "if cutConfirmed {", "if false {"},
		{"5 a record starts with the complement", "wire.go", "^c.first", "0xff"},
		{"6 the reader skips what it has", "inbound.go", "int(min(uint64(n), in.got-in.next))", "0"},
		{"6 a gap resets", "inbound.go", "offset < g.offset || offset > in.got", "offset < g.offset"},
		{"6 the reader drops a lane that it has read past", "inbound.go", "case in.taken > g.socket:", "case false:"},
		{"6 a late cut alone does not end a lane", "inbound.go", "\t\t\tgo s.socketSpoke(l)\n", "\t\t\ts.abandon(l, errPeerLost)\n"},
		{"7 the reader keeps its ring", "inbound.go", "Buffered(1); n > 0 {", "Buffered(1); n > 0 && !l.down.Load() {"},
		{"8 socket activity ends a lane", "inbound.go", "\t\ts.watchSocket(g)\n", ""},
		{"8 a lane for life waits longer for its marker", "lane.go", "grace = fixedGrace", "_ = fixedGrace"},
		{"9 a record waits for data", "outbound.go", "if from == end {", "if from == end && !cutConfirmed {"},
		{"9 a record reveals a gap", "outbound.go", "\t\ts.revealGap(out.current)\n", ""},
		{"10 the FIN comes last", "outbound.go", "if out.unsettled || out.resending.Load() != nil {\n\t\treturn", "if out.resending.Load() != nil {\n\t\treturn"},
		{"10 the FIN follows the resend", "outbound.go", "if out.unsettled || out.resending.Load() != nil {\n\t\treturn", "if out.unsettled {\n\t\treturn"},
		{"10 Close resets if it gives up", "close.go", "if reset || !drained {", "if _ = drained; reset {"},
		{"10 no FIN overtakes a reset", "outbound.go", "s.socket.Abort()", ""},
		{"11 an exit from rdma resets", "outbound.go", "if l.shared == nil {\n\t\ts.expose(true)", "if false {\n\t\ts.expose(true)"},
		{"11 an exit during a resend resets", "outbound.go", "\ts.expose(true)\n\ts.out.put", "\ts.expose(false)\n\ts.out.put"},
		{"12 a FIN in place of a record resets", "inbound.go", "(!g.complete || len(in.early) > 0)", "len(in.early) > 0"},
		{"12 a record goes before the FIN", "outbound.go", "len(out.record) > 0 && out.unsealed {", "false {"},
		{"12 a record that has begun is finished", "write.go", " || ours > 0", ""},
		{"13 Close drains a resend", "close.go", " || s.resendDue()\n", "\n"},
		{"13 Close drains a resend that has begun", "lane.go", " && (l.final&link.Finished == 0 || l.shared != nil)", ""},
		{"an idle lane is probed", "upkeep.go", "\t\t\t\tl.Watch()\n", ""},
		{"a reset is kept for the reader", "inbound.go", "if s.wasReset.Load() {", "if false {"},
		{"a writer leaves a stopped reader", "stall.go", "case waited >= stoppedAfter && !l.terms.Fixed:", "case false:"},
		{"a write does not wait to be told of the end", "write.go", "\ts.out.stop.Or(stopChanged) // whoever ended", "\t// whoever ended"},
		{"a loan outlives its lane", "lane.go", "l.lent[d.direction] = d.lent", ""},
	} {
		mutants = append(mutants, explore.Mutant{Name: m[0], File: "../" + m[1], Old: m[2], New: m[3]})
	}
	explore.Kill(t, "TestScripts|TestRandomPrograms", mutants...)
}
