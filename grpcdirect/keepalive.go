package grpcdirect

import (
	"time"

	"github.com/ringlane/ringlane/grpcdirect/internal/wire"
)

const defaultKeepaliveTimeout = 20 * time.Second

// pause sleeps, and reports whether the session is still alive. Like the other
// methods in this file, it is called without the lock.
func (s *session) pause(d time.Duration) bool {
	t := time.NewTimer(d)
	defer t.Stop()
	select {
	case <-t.C:
		return true
	case <-s.dead:
		return false
	}
}

// awaitQuiet returns true once activity has been idle, with the same count,
// for d and up to an eighth more. Sampling keeps the clock off the path of a
// call. activity is called with the lock held.
func (s *session) awaitQuiet(d time.Duration, activity func() (count uint64, idle bool)) bool {
	const samples = 8
	var last uint64
	for quiet := -1; ; {
		s.mu.Lock()
		count, idle := activity()
		s.mu.Unlock()
		switch {
		case !idle:
			quiet = -1
		case count != last:
			quiet = 0
		default:
			quiet++
		}
		if last = count; quiet == samples {
			return true
		}
		if !s.pause(max(d/samples, time.Millisecond)) {
			return false
		}
	}
}

// keepAlive pings a peer that has been silent for the interval, and ends the
// session if it then stays silent for the timeout. wanted is called with the lock held.
func (s *session) keepAlive(interval, timeout time.Duration, wanted func() bool) {
	if timeout <= 0 {
		timeout = defaultKeepaliveTimeout
	}
	for s.awaitQuiet(interval, func() (uint64, bool) { return s.in.received.Load(), wanted() }) {
		s.mu.Lock()
		before := s.in.received.Load()
		s.post(wire.Ping, 0)
		s.mu.Unlock()
		for left := timeout; s.in.received.Load() == before; left -= interval {
			if left <= 0 {
				s.abort(unavailable("%v did not answer a keepalive ping within %v", s.raw.RemoteAddr(), timeout))
			}
			if !s.pause(min(left, interval)) || left <= 0 {
				return
			}
		}
	}
}
