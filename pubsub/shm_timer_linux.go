package pubsub

import (
	"fmt"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// kernelTimer is a timer that is waited for in Go's poller. Go's own timers sleep for at
// least a millisecond, and in an idle process each expiry wakes the runtime's monitor
// thread too, which costs more than all that an idle subscriber does.
type kernelTimer struct {
	file *os.File
	raw  syscall.RawConn
	step func(fd uintptr) bool
	due  time.Duration // for step to set the timer to; 0 once it has
}

func (t *kernelTimer) open() error {
	fd, err := unix.TimerfdCreate(unix.CLOCK_MONOTONIC, unix.TFD_NONBLOCK|unix.TFD_CLOEXEC)
	if err != nil {
		return fmt.Errorf("create a timer: %w (raise ulimit -n)", err)
	}
	t.file, t.step = os.NewFile(uintptr(fd), "timerfd"), t.setOnce
	t.raw, _ = t.file.SyscallConn() // fails only for a nil file
	return nil
}

// sleep waits for about d, which must be positive. It returns false if the timer is closed.
func (t *kernelTimer) sleep(d time.Duration) bool {
	t.due = d
	return t.raw.Read(t.step) == nil
}

// setOnce sets the timer and asks to park; called again, it is done. Setting a timer
// clears its expiries, so they never need reading.
func (t *kernelTimer) setOnce(fd uintptr) bool {
	if t.due == 0 {
		return true
	}
	spec := unix.ItimerSpec{Value: unix.NsecToTimespec(int64(t.due))}
	t.due = 0
	return unix.TimerfdSettime(int(fd), 0, &spec, nil) != nil
}

// close ends a pending sleep. It does nothing if the timer is not open.
func (t *kernelTimer) close() { t.file.Close() }
