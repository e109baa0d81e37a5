package model

import (
	"cmp"
	"testing"

	"github.com/ringlane/ringlane/internal/testing/labtest"
)

type (
	writes  = [2]uint8
	endings = [2]ending
)

var anyEndings = endings{mayEnd, mayEnd}

// on completes a scenario for a link.
func (sc scenario) on(link string) scenario {
	sc.rdma = link == "rdma"
	sc.ring, sc.window = cmp.Or(sc.ring, 2), cmp.Or(sc.window, 1)
	return sc
}

// A size says in which runs a scenario is searched.
type size int

const (
	small  size = iota // in all
	medium             // unless the race detector, which has nothing to find here, slows the search
	large              // in long runs
)

func TestProtocol(t *testing.T) {
	for _, c := range []struct {
		name      string
		shm, rdma size
		scenario
	}{
		{"greeting", small, large, scenario{writes: writes{2, 2}, ungreeted: true, slowSocket: true, endings: anyEndings}},
		{"greeting and failure", medium, large, scenario{writes: writes{1, 2}, ungreeted: true, lanes: 1, faults: 1, endings: anyEndings}},
		{"stopped readers", small, medium, scenario{writes: writes{3, 3}, lanes: 1, attached: true, lazyReader: true}},
		{"failure", small, medium, scenario{writes: writes{1, 1}, lanes: 1, faults: 1, endings: endings{mayEnd, mayClose}}},
		{"failure with full sockets", small, medium, scenario{writes: writes{3, 3}, lanes: 1, faults: 1, attached: true, ring: 3}},
		{"failure and Close", medium, medium, scenario{writes: writes{2, 2}, lanes: 1, faults: 1, attached: true, endings: endings{mayClose, 0}}},
		{"eviction", medium, medium, scenario{writes: writes{2, 0}, lanes: 1, faults: 1, leaves: 1, attached: true, endings: endings{mayEnd, mayClose}}},
		{"second failure", small, medium, scenario{writes: writes{2, 1}, lanes: 2, faults: 2, attached: true}},
		{"second failure and an end", medium, medium, scenario{writes: writes{3, 0}, lanes: 2, faults: 2, attached: true, endings: endings{mayEnd, 0}}},

		{"all of one lane", large, large, scenario{writes: writes{1, 1}, lanes: 1, faults: 1, leaves: 1, attached: true, endings: anyEndings}},
		{"slow socket", large, large, scenario{writes: writes{2, 1}, lanes: 1, faults: 1, attached: true, slowSocket: true, window: 2, endings: anyEndings}},
		{"all of two lanes one way", large, large, scenario{writes: writes{3, 0}, lanes: 2, faults: 2, leaves: 1, endings: endings{mayEnd, 0}}},
		{"two lanes both ways", large, large, scenario{writes: writes{2, 1}, lanes: 2, faults: 2, attached: true, endings: endings{mayClose, mayShut}}},
	} {
		for link, size := range map[string]size{"shm": c.shm, "rdma": c.rdma} {
			if size == large && !labtest.Long() || size >= medium && labtest.Race {
				continue
			}
			t.Run(c.name+"/"+link, func(t *testing.T) {
				r := search(c.on(link))
				if r.violation != "" {
					t.Fatal(r)
				}
				t.Logf("%d states", r.states)
			})
		}
	}
}

// Each case passes with every rule, and fails in the given way without one.
// The -v flag prints the shortest way there.
func TestEveryRuleIsNeeded(t *testing.T) {
	const (
		short    = "EOF before the last byte"
		wrong    = "a byte is lost or repeated"
		needless = "an error that TCP would not give"
		hang     = "Read hangs"
	)
	oneWay := scenario{writes: writes{2, 0}, lanes: 1, faults: 1, endings: endings{mayEnd, 0}}
	evicting := scenario{writes: writes{2, 0}, lanes: 1, faults: 1, leaves: 1, attached: true}
	twoLanes := scenario{writes: writes{2, 0}, lanes: 2, faults: 1, attached: true}
	anyCut := scenario{writes: writes{3, 0}, lanes: 1, faults: 1}
	closing := scenario{writes: writes{1, 1}, lanes: 1, faults: 1, attached: true, endings: endings{mayClose, 0}}
	exiting := scenario{writes: writes{2, 1}, lanes: 1, faults: 1, endings: endings{mayExit, 0}}
	full := scenario{writes: writes{3, 3}, lanes: 1, faults: 1, attached: true, ring: 3}
	greeting := scenario{writes: writes{1, 0}, ungreeted: true, slowSocket: true, endings: endings{mayEnd, 0}}
	lazy := scenario{writes: writes{3, 0}, lanes: 1, attached: true, lazyReader: true}

	tested := map[rule]bool{}
	for _, c := range []struct {
		name string
		rule
		link string
		scenario
		want string
	}{
		{"a lone greeting goes only to a quiet dialer", greetOnlyIfQuiet, "shm", greeting, needless},
		{"1 the peer is ready first", waitForPeerReady, "shm", oneWay, short},
		{"1 the socket gets what it is owed first", flushBeforeCut, "rdma", twoLanes, wrong},
		{"2 the reader looks for a cut after each read", lookForCutAfterRead, "shm", oneWay, short},
		{"3 a resend starts at the last credit", resendFromCredit, "rdma", oneWay, hang},
		{"3 a lane that stops takes in what its card has acknowledged", reapAtStop, "rdma", evicting, "a record leaves a gap"},
		{"3 an acknowledgement counts only after a credit", needCreditForCut, "rdma", oneWay, short},
		{"3 a publication sees that the lane has stopped", publishSeesStop, "shm", oneWay, short},
		{"4 no record after an unconfirmed cut", noRecordIfUnconfirmed, "rdma", oneWay, "a record is taken for data"},
		{"5 a record after a confirmed cut", recordIfConfirmed, "shm", oneWay, "data is taken for a record"},
		{"5 a record starts with the complement", complementFirstByte, "shm", anyCut, "a record is taken for data"},
		{"6 the reader skips what it has", skipDuplicates, "rdma", oneWay, wrong},
		{"6 the reader drops a lane that it has read past", dropLateLane, "rdma", oneWay, wrong},
		{"7 the reader keeps its ring", keepUnreadRing, "shm", oneWay, short},
		{"8 socket activity ends a lane", watchSocket, "rdma", oneWay, hang},
		{"9 a record waits for data", recordWaitsForData, "shm", exiting, needless},
		{"9 a record reveals a gap", recordRevealsGap, "rdma", evicting, hang},
		{"9 a resend does not block reading", resendInBackground, "rdma", full, hang},
		{"10 the FIN comes last", finComesLast, "rdma", oneWay, short},
		{"11 an exit resets", exitResets, "rdma", oneWay, short},
		{"12 a FIN in place of a record resets", finForRecordResets, "rdma", oneWay, short},
		{"13 Close drains a resend", drainResend, "rdma", closing, needless},
		{"13 Close drains a greeting", drainGreeting, "shm", greeting, needless},
		{"13 Close drains until its FIN is acknowledged", drainUntilFINIsAcked, "rdma", closing, needless},
		{"a writer probes the lane", probeLane, "rdma", oneWay, hang},
		{"a socket's error is kept for the reader", latchSocketError, "rdma", exiting, short},
		{"a writer leaves a stopped reader", leaveStoppedReader, "shm", lazy, "Write waits though the socket has room"},
	} {
		tested[c.rule] = true
		t.Run(c.name, func(t *testing.T) {
			sc := c.on(c.link)
			if !labtest.Race {
				if r := search(sc); r.violation != "" {
					t.Fatalf("with the rule: %v", r)
				}
			}
			sc.without = c.rule
			r := search(sc)
			if r.violation != c.want {
				t.Fatalf("want %q; got %v", c.want, r)
			}
			t.Log(r)
		})
	}
	if len(tested) != int(rules-1) {
		t.Errorf("%d of %d rules have a case", len(tested), rules-1)
	}
}
