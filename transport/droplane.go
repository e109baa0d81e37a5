package transport

import "github.com/ringlane/ringlane/transport/internal/reason"

var (
	errDroppedInOrder = reason.New(reason.Evicted, "the soak gave the lane up")
	errDroppedAtOnce  = reason.New(reason.Failed, "the soak killed the lane")
)

// DropLane ends the connection's lane, as an eviction does if orderly is set, and
// otherwise as a failure of its link does. It reports whether there was a lane
// that the connection can do without. It is no part of the API: cmd/soak reaches
// it through an interface assertion.
func (r rawConn) DropLane(orderly bool) bool {
	l := r.conn.conn.Lane()
	switch {
	case l == nil || l.Fixed():
		return false
	case orderly:
		l.Leave(errDroppedInOrder)
	default:
		l.Fail(errDroppedAtOnce)
	}
	return true
}
