//go:build linux

package shm

import (
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/internal/testing/explore"
	"github.com/ringlane/ringlane/transport/internal/link"
)

// A stage runs one end's real sleep against its peer's real wake-up, on one
// goroutine, over a real socket pair and edge-triggered epoll. The peer's steps
// are slipped in at picked points: around each look, and while parked.
type stage struct {
	syscall.RawConn
	t     *testing.T
	pick  explore.Pick
	fds   [2]int
	epoll int
	steps []func()
	lost  bool
}

func (s *stage) peerStep() {
	step := s.steps[0]
	s.steps = s.steps[1:]
	step()
}

func (s *stage) interleave() {
	for len(s.steps) > 0 && s.pick(2) == 1 {
		s.peerStep()
	}
}

// Control is the peer's send, which may come well after it cleared the flag.
func (s *stage) Control(send func(uintptr)) error {
	s.steps = append([]func(){func() { send(uintptr(s.fds[1])) }}, s.steps...)
	return nil
}

func (s *stage) Read(step func(uintptr) bool) error  { return s.park(step, unix.EPOLLIN) }
func (s *stage) Write(step func(uintptr) bool) error { return s.park(step, unix.EPOLLOUT) }

// park is Go's poller: it forgets earlier edges, and calls step after each new one.
func (s *stage) park(step func(uintptr) bool, want uint32) error {
	for s.edge(); !step(uintptr(s.fds[0])); s.interleave() {
		for s.edge()&want == 0 {
			if s.lost = len(s.steps) == 0; s.lost {
				return nil
			}
			s.peerStep()
		}
	}
	return nil
}

func (s *stage) edge() uint32 {
	var events [1]unix.EpollEvent
	_, _ = unix.EpollWait(s.epoll, events[:], 0)
	return events[0].Events
}

type condition func() bool

func (c condition) Ready() bool { return c() }

func newStage(t *testing.T) *stage {
	s := &stage{t: t}
	s.fds = must(unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_NONBLOCK, 0))
	s.epoll = must(unix.EpollCreate1(0))
	check(t, unix.EpollCtl(s.epoll, unix.EPOLL_CTL_ADD, s.fds[0], &unix.EpollEvent{Events: unix.EPOLLIN | unix.EPOLLOUT | unix.EPOLLET}))
	t.Cleanup(func() { _, _, _ = unix.Close(s.fds[0]), unix.Close(s.fds[1]), unix.Close(s.epoll) })
	return s
}

func TestEveryWakeUp(t *testing.T) {
	s := newStage(t)
	seg := testSegment(t)
	type script func(own, peer *driver) (d link.Direction, ready func() bool, steps []func())
	for name, script := range map[string]script{
		"two bytes": func(own, peer *driver) (link.Direction, func() bool, []func()) {
			write := func() { must(peer.send.Write([]byte{0})) }
			return link.In, func() bool { return must(own.receive.Buffered(2)) == 2 }, []func(){write, peer.Sent, write, peer.Sent}
		},
		"room": func(own, peer *driver) (link.Direction, func() bool, []func()) {
			must(own.send.Write(make([]byte, MinRing)))
			read := func() { _ = peer.receive.Discard(MinRing / 4) }
			return link.Out, func() bool { return must(own.send.Free(MinRing)) >= MinRing/2 }, []func(){read, peer.Consumed, read, peer.Consumed}
		},
		"end": func(own, peer *driver) (link.Direction, func() bool, []func()) {
			return link.In, func() bool { return own.Peer() != 0 }, []func(){func() { peer.Shut(link.Finished) }}
		},
	} {
		for _, backlog := range []int32{0, drainEvery} {
			schedules := explore.All(t, func(pick explore.Pick) {
				clear(seg.bytes[:headerSlots*seg.Slot])
				drainWakes(uintptr(s.fds[0]))
				sock := &Socket{raw: s, backlog: backlog}
				own, peer := must(newDriver(seg, dialer, sock)), must(newDriver(seg, listener, sock))
				d, ready, steps := script(own, peer)
				s.pick, s.steps, s.lost = pick, steps, false
				look := condition(func() bool {
					s.interleave()
					defer s.interleave()
					return ready()
				})
				for !look() && !s.lost {
					own.Sleep(d, look)
				}
				if s.lost {
					t.Errorf("%s: the sleeper was never woken", name)
				}
			})
			t.Logf("%s: %d schedules", name, schedules)
		}
	}
}

func TestEveryRuleIsNeeded(t *testing.T) {
	explore.Kill(t, "^TestEveryWakeUp",
		explore.Mutant{Name: "second look", File: "driver.go", Old: "Store(1)\n\treturn s.condition.Ready()", New: "Store(1)\n\treturn false"},
		explore.Mutant{Name: "flag before look", File: "driver.go", Old: "d.own.asleep[direction].Store(1)", New: "defer d.own.asleep[direction].Store(1)"},
		explore.Mutant{Name: "writer is woken", File: "driver.go", Old: "<= d.segment.Ring/4*3", New: "< d.segment.Ring/2"},
	)
}
