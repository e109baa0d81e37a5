//go:build linux

package proctest

import (
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"runtime"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// Launcher starts a command on some machine and copies its output to stdout and stderr.
type Launcher func(c Cmd, stdout, stderr io.Writer) (Process, error)

// Process is a started command. Writing and closing act on its standard input.
type Process interface {
	io.WriteCloser
	Pid() int
	// Signal does nothing once the process has ended.
	Signal(sig syscall.Signal) error
	// Wait returns when the process has ended and its output has been copied.
	// It may be called any number of times.
	Wait() error
}

// ExitError reports a process that ended with a non-zero status or by a signal.
type ExitError struct {
	Code   int            // -1 after a signal
	Signal syscall.Signal // 0 after an exit
}

func (e *ExitError) Error() string {
	if e.Signal != 0 {
		return "signal: " + e.Signal.String()
	}
	return fmt.Sprintf("exit status %d", e.Code)
}

type child struct {
	io.WriteCloser
	cmd  *exec.Cmd
	done chan struct{}
	err  error
}

// Launch is the Launcher for this machine. The child leads a process group, which is killed when
// the child ends; the child is killed if this process dies.
func Launch(c Cmd, stdout, stderr io.Writer) (Process, error) {
	if len(c.Args) == 0 {
		return nil, errors.New("proctest: empty command")
	}
	cmd := exec.Command(c.Args[0], c.Args[1:]...)
	cmd.Dir, cmd.Env = c.Dir, append(os.Environ(), c.Env...)
	cmd.Stdout, cmd.Stderr = stdout, stderr
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
	cmd.WaitDelay = 10 * time.Second // for a descendant that left the group and holds the pipes
	stdin, err := cmd.StdinPipe()
	if err != nil {
		return nil, err
	}
	p := &child{WriteCloser: stdin, cmd: cmd, done: make(chan struct{})}
	started := make(chan error)
	go p.run(started)
	if err := <-started; err != nil {
		return nil, err
	}
	return p, nil
}

func (p *child) run(started chan<- error) {
	defer close(p.done)
	// Pdeathsig fires when the forking thread ends, so that thread must outlive the child.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	err := p.cmd.Start()
	started <- err
	if err != nil {
		return
	}
	// Until the leader is reaped its number cannot be reused, so the group is certainly ours.
	var info unix.Siginfo
	for errors.Is(unix.Waitid(unix.P_PID, p.Pid(), &info, unix.WEXITED|unix.WNOWAIT, nil), unix.EINTR) {
		continue
	}
	_ = unix.Kill(-p.Pid(), unix.SIGKILL)
	p.err = p.cmd.Wait()
	if exit, ok := errors.AsType[*exec.ExitError](p.err); ok {
		e := &ExitError{Code: exit.ExitCode()}
		if status, ok := exit.Sys().(syscall.WaitStatus); ok && status.Signaled() {
			e.Signal = status.Signal()
		}
		p.err = e
	}
}

func (p *child) Pid() int { return p.cmd.Process.Pid }

func (p *child) Signal(sig syscall.Signal) error {
	if err := p.cmd.Process.Signal(sig); !errors.Is(err, os.ErrProcessDone) {
		return err
	}
	return nil
}

func (p *child) Wait() error {
	<-p.done
	return p.err
}
