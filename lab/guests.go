//go:build linux

package main

import (
	"context"
	"crypto/sha256"
	"embed"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/internal/testing/labtest/agent"
)

//go:embed rdmavm guest
var scripts embed.FS

// guests is the right to use one pair of guests, booted or not. Their directory holds:
//
//	lock     locked by whoever runs a job
//	vm/      made anew at each boot; the guests see it as /run/state
//	vm/pid   the process group of rdmavm and QEMU, which keep it locked while they live
//	vm/stamp which scripts the guests run; absent if they must not be used again
type guests struct {
	*options
	cache, dir string
	lock       *os.File

	client *agent.Client // nil until connected
	hangUp context.CancelFunc
}

// acquire waits for its turn on the guests.
func acquire(ctx context.Context, o *options) (*guests, error) {
	cache, err := os.UserCacheDir()
	if err != nil {
		return nil, err
	}
	g := &guests{options: o, cache: filepath.Join(cache, "ringlane-lab")}
	g.dir = filepath.Join(g.cache, "guests-"+o.kernel+"-"+o.driver)
	if o.once {
		g.dir, err = os.MkdirTemp("", "ringlane-lab-")
	} else {
		err = os.MkdirAll(g.dir, 0o700)
	}
	if err != nil {
		return nil, err
	}
	if g.lock, err = os.Create(filepath.Join(g.dir, "lock")); err != nil {
		return nil, err
	}
	locked := make(chan error, 1)
	go func() { locked <- unix.Flock(int(g.lock.Fd()), unix.LOCK_EX) }()
	for notice := time.After(time.Second); ; {
		select {
		case err := <-locked:
			return g, err
		case <-notice:
			fmt.Fprintln(os.Stderr, "lab: waiting for another job to end")
		case <-ctx.Done():
			return nil, fmt.Errorf("waiting for another job: %w", context.Cause(ctx))
		}
	}
}

func (g *guests) release() {
	g.disconnect()
	if g.once {
		g.stop()
		_ = os.RemoveAll(g.dir)
	}
	_ = g.lock.Close()
}

func stopGuests(ctx context.Context, o *options) error {
	g, err := acquire(ctx, o)
	if err != nil {
		return err
	}
	defer g.release()
	g.stop()
	return nil
}

func (g *guests) path(name string) string { return filepath.Join(g.dir, "vm", name) }

func (g *guests) alive() bool {
	f, err := os.Open(g.path("pid"))
	if err != nil {
		return false
	}
	defer f.Close()
	return errors.Is(unix.Flock(int(f.Fd()), unix.LOCK_SH|unix.LOCK_NB), unix.EWOULDBLOCK)
}

func (g *guests) stop() {
	g.disconnect()
	text, _ := os.ReadFile(g.path("pid"))
	group, _ := strconv.Atoi(string(text))
	for group > 1 && g.alive() && unix.Kill(-group, unix.SIGKILL) == nil {
		time.Sleep(50 * time.Millisecond)
	}
}

// condemn makes the next job boot new guests.
func (g *guests) condemn() { _ = os.Remove(g.path("stamp")) }

func (g *guests) usable() bool {
	text, _ := os.ReadFile(g.path("stamp"))
	return string(text) == stamp() && g.alive()
}

func stamp() string {
	h := sha256.New()
	_ = fs.WalkDir(scripts, ".", func(name string, _ fs.DirEntry, _ error) error {
		text, _ := scripts.ReadFile(name)
		_, err := h.Write(text)
		return err
	})
	return fmt.Sprintf("%d %x", agent.Version, h.Sum(nil))
}

// boot starts new guests and does not wait for them.
func (g *guests) boot() error {
	g.stop()
	fmt.Fprintf(os.Stderr, "lab: booting two guests with Linux %s and %s\n", g.kernel, g.driver)
	if err := g.layOut(); err != nil {
		return err
	}
	log, err := os.Create(g.path("log"))
	if err != nil {
		return err
	}
	defer log.Close()
	pid, err := os.Create(g.path("pid"))
	if err != nil {
		return err
	}
	defer pid.Close()
	if err := unix.Flock(int(pid.Fd()), unix.LOCK_EX); err != nil {
		return err
	}
	// The guests outlive this process, and must not hold its caller's pipes and locks.
	if err := unix.CloseRange(3, math.MaxUint32, unix.CLOSE_RANGE_CLOEXEC); err != nil {
		return fmt.Errorf("close_range: %w (the lab needs Linux 5.11 or later)", err)
	}
	cmd := exec.Command("bash", "rdmavm", g.kernel, g.driver, filepath.Join(g.cache, "kernel-"+g.kernel))
	cmd.Dir, cmd.Stdout, cmd.Stderr, cmd.ExtraFiles = g.path(""), log, log, []*os.File{pid}
	cmd.Env = append(os.Environ(), "PATH="+os.Getenv("PATH")+":/usr/sbin:/sbin")
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	if g.once {
		// Linux may share the processors equally among sessions, whatever their priorities. In
		// this one, the guests come before what the caller runs beside them at low priority.
		cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGTERM}
	}
	if err := cmd.Start(); err != nil {
		return err
	}
	go func() { _ = cmd.Wait() }()
	_, err = fmt.Fprint(pid, cmd.Process.Pid)
	return errors.Join(err, os.WriteFile(g.path("stamp"), []byte(stamp()), 0o600))
}

func (g *guests) layOut() error {
	for _, program := range []string{"qemu-system-x86_64", "busybox", "cpio", "xz", "rdma"} {
		if _, err := exec.LookPath(program); err != nil {
			return fmt.Errorf("%s is missing; scripts/test install fetches what the lab needs", program)
		}
	}
	self, err := os.ReadFile("/proc/self/exe")
	if err != nil {
		return err
	}
	return errors.Join(
		os.RemoveAll(g.path("")),
		os.CopyFS(g.path(""), scripts),
		os.WriteFile(g.path("guest/lab"), self, 0o600),
		unix.Mkfifo(g.path("host.in"), 0o600),
		unix.Mkfifo(g.path("host.out"), 0o600),
	)
}

// connect opens the serial line to guest 1. It is closed if the guests stop.
func (g *guests) connect() error {
	if g.client != nil {
		return nil
	}
	w, err := os.OpenFile(g.path("host.in"), os.O_RDWR, 0)
	if err != nil {
		return err
	}
	r, err := os.OpenFile(g.path("host.out"), os.O_RDWR, 0)
	if err != nil {
		return errors.Join(err, w.Close())
	}
	ctx, cancel := context.WithCancel(context.Background())
	g.client = agent.NewClient(r, w)
	g.hangUp = func() {
		cancel()
		_, _ = r.Close(), w.Close()
	}
	go func(hangUp func()) {
		for ctx.Err() == nil && g.alive() {
			time.Sleep(250 * time.Millisecond)
		}
		hangUp()
	}(g.hangUp)
	return nil
}

func (g *guests) disconnect() {
	if g.client != nil {
		g.hangUp()
		g.client = nil
	}
}
