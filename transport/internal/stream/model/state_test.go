// Package model checks the stream protocol of docs/protocol.md by visiting every
// state that two ends can reach within small bounds. It shares no code with
// package stream, and has only tests.
//
// The files follow the protocol:
//
//   - state_test.go: the state, the bounds, and a switch for each rule
//   - socket_test.go: TCP as Linux has it, with FIN, RST and linger
//   - lane_test.go: attaching, delivery, credits, acknowledgements and failures
//   - writer_test.go, reader_test.go: the two halves of an end
//   - search_test.go: the search, and the properties that it checks
package model

// A rule is one part of the protocol that a run can leave out.
type rule uint8

const (
	noRule rule = iota
	greetOnlyIfQuiet
	waitForPeerReady
	flushBeforeCut
	lookForCutAfterRead
	resendFromCredit
	reapAtStop
	needCreditForCut
	publishSeesStop
	noRecordIfUnconfirmed
	recordIfConfirmed
	complementFirstByte
	skipDuplicates
	dropLateLane
	keepUnreadRing
	watchSocket
	recordWaitsForData
	recordRevealsGap
	resendInBackground
	finComesLast
	exitResets
	finForRecordResets
	drainResend
	drainGreeting
	drainUntilFINIsAcked
	probeLane
	latchSocketError
	leaveStoppedReader
	rules // how many there are, with noRule
)

// A scenario bounds a search. End 0 is the dialer.
type scenario struct {
	rdma    bool
	writes  [2]uint8 // bytes that each program may write
	lanes   int
	faults  uint8 // lanes that one end may stop or refuse, unknown to the other
	leaves  uint8 // evictions
	ring    uint8 // bytes in a ring
	window  uint8 // room in a socket's receive buffer, and as much in its send buffer
	endings [2]ending

	attached   bool // the first lane is there from the start
	ungreeted  bool // the greeting is yet to be sent
	slowSocket bool // each segment arrives in a step of its own
	lazyReader bool // a writer must make progress while its reader does not read

	without rule
}

// An ending is a set of ways in which a program may finish.
type ending uint8

const (
	mayShut ending = 1 << iota
	mayClose
	mayExit
	mayEnd = mayShut | mayClose | mayExit
)

// text is what each program writes. The alphabet has two letters, so the first
// byte of every record is also a byte of the stream.
var text = [...]uint8{0, 1, 1, 0}

// state is all that changes. It has no pointers, so that assignment copies it.
type state struct {
	ends   [2]end
	pipes  [2]pipe // by writer
	reset  bool    // an RST has ended the TCP connection
	failed uint8   // faults so far
	left   uint8   // evictions so far

	cardDied bool // with bytes or a marker that it had acknowledged

	greeting    greeting
	greetedIdle bool // the greeting went out alone, before any data or FIN had come
}

type greeting uint8

const (
	greetingRemoved greeting = iota
	greetingOwed
	greetingSent
)

type life uint8

const (
	open life = iota
	closing
	closed
	exited
)

// An end is one process.
type end struct {
	life  life
	ports [2]port // by lane

	written    uint8 // bytes that Write has taken
	flushed    uint8 // offset of the next byte that the socket is owed
	sent       uint8 // tokens put on the socket after the greeting
	lane       uint8 // 1 + the lane that the writer is on, or 0
	record     token // the resume record that is owed, if any
	recordDue  bool  // the record must go even if only a FIN follows
	recordNow  bool  // it must go even if nothing does
	shut       bool  // the program will write no more
	peerClosed bool  // writes fail

	read     uint8 // bytes that Read has returned
	taken    uint8 // tokens taken from the socket after the greeting
	position uint8 // offset of the socket's next data byte
	finished bool  // Read has returned io.EOF or an error

	errorTaken bool // a background write has consumed the socket's error
}

type phase uint8

const (
	absent phase = iota
	up
	stopped
)

// Bits of an end marker. A reset needs none here, since the socket carries it too.
const (
	markFinished uint8 = 1 << iota
	markClosed
	markLeaving
)

// A port is one end's side of a lane.
type port struct {
	phase phase

	cutOffset, cutSocket uint8
	posted               uint8 // bytes published; the first comes with the cut
	visible              uint8 // those that were published before the lane stopped
	marker               uint8
	credit               uint8 // 0: none, 1: the cut, 1+n: the cut and n bytes
	receipt              uint8 // the last marker that is known to be delivered
	refused              bool  // a send found the peer gone; kept only without probeLane

	seen       uint8 // bytes of the peer's that this process has found in its ring
	consumed   uint8
	peerMarker uint8
	acked      uint8 // the marker that its card has acknowledged, with all before it
	passed     bool  // the reader is back on the socket
}

// A world is a state under a scenario, while one step changes it.
type world struct {
	state
	scenario
	violation string
}

func (w *world) has(r rule) bool { return w.without != r }

func (w *world) violate(what string) {
	if w.violation == "" {
		w.violation = what
	}
}

func (e *end) gone() bool { return e.life >= closed }
