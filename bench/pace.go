//go:build linux

package main

import (
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/bench/internal/results"
)

const (
	// Below this interval no sleep is short enough, so a lone connection spins between operations.
	// The test of CPU time does not, since the spinning would hide what it measures.
	spinBelow = 50 * time.Microsecond
	// Go's timers can be a millisecond late, which would turn shorter intervals into bursts.
	timerfdBelow = 5 * time.Millisecond
)

// schedule charges each operation from the time it was due, so a stall counts against every
// operation that it holds up and not only the one that met it (no coordinated omission).
// The benchmark's own lateness in waking is not charged: the queue is replayed with exact arrivals.
type schedule struct {
	offset, interval float64 // nanoseconds
	served           int64
	free             time.Duration // when the last operation would have ended
}

func (s *schedule) due() time.Duration {
	return time.Duration(s.offset + float64(s.served)*s.interval)
}

// serve returns the latency of the next operation, given how long it took once begun.
func (s *schedule) serve(took time.Duration) time.Duration {
	due := s.due()
	s.free = max(s.free, due) + took
	s.served++
	return s.free - due
}

// pace calls op at this worker's share of the trial's rate.
func (t *trial) pace(w *worker, op func() error) error {
	gap := float64(time.Second) / float64(t.Pace)
	s := schedule{offset: gap * float64(w.index), interval: gap * float64(t.Conns)}
	sleep := func(d time.Duration) { t.sleep(d) }
	if interval := time.Duration(s.interval); interval < spinBelow && t.Conns == 1 && t.Test != results.CPUTest {
		sleep = func(time.Duration) {}
	} else if interval < timerfdBelow {
		timer, err := newFineTimer()
		if err != nil {
			return err
		}
		defer timer.Close()
		sleep = timer.sleep
	}
	for s.due() < t.duration && (w.ops == 0 || !w.stop.Load()) {
		begun := w.now()
		for ; begun < s.due() && t.ctx.Err() == nil; begun = w.now() {
			sleep(s.due() - begun)
		}
		if err := op(); err != nil {
			return err
		}
		w.times.Record(s.serve(w.now() - begun))
		w.ops++
	}
	t.sleep(t.duration - w.now())
	// What was still queued at the end has waited at least this long.
	for end := min(s.free, t.duration); s.due() < end && t.ctx.Err() == nil; {
		w.times.Record(s.serve(0))
	}
	return nil
}

// fineTimer sleeps in the netpoller, for as little as the kernel can.
type fineTimer struct {
	*os.File
	fd int
}

func newFineTimer() (fineTimer, error) {
	fd, err := unix.TimerfdCreate(unix.CLOCK_MONOTONIC, unix.TFD_NONBLOCK|unix.TFD_CLOEXEC)
	if err != nil {
		return fineTimer{}, withCure(os.NewSyscallError("timerfd_create", err))
	}
	return fineTimer{os.NewFile(uintptr(fd), "timerfd"), fd}, nil
}

func (t fineTimer) sleep(d time.Duration) {
	var expirations [8]byte
	if unix.TimerfdSettime(t.fd, 0, &unix.ItimerSpec{Value: unix.NsecToTimespec(int64(d))}, nil) == nil {
		_, _ = t.Read(expirations[:])
	}
}
