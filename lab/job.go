//go:build linux

package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"sync"
	"syscall"
	"time"

	"github.com/ringlane/ringlane/internal/testing/proctest"
)

const (
	bootLimit  = 8 * time.Minute // the first boot downloads a kernel, and may build a driver
	choreLimit = time.Minute
	killLimit  = 15 * time.Second
)

var (
	kernelWarning = regexp.MustCompile(`cut here|WARNING:|lockup|blocked for more|detected stall|Out of memory|unregister_netdevice`)
	kernelFailure = regexp.MustCompile(`BUG:|kernel BUG|Oops|general protection fault|Kernel panic`)
	// A busy host makes the guests' watchdogs report this. A real one makes the job time out.
	kernelLockup = regexp.MustCompile(`BUG: (soft|workqueue) lockup`)
)

// job runs work on clean guests, which see the checkout as it is now and have the files of the
// programs directory, if any, in /run/lab/job. A kernel failure or a leak fails the job.
func (g *guests) job(ctx context.Context, checkout, programs string, work func() error) error {
	if err := g.prepare(ctx, checkout, programs); err != nil {
		return err
	}
	before := g.consoles()
	err := work()
	if err == nil {
		err = g.chore(ctx, choreLimit, proctest.Command("lab-idle"))
	}
	for i, console := range g.consoles() {
		news := bytes.TrimPrefix(console, before[i])
		if failed := kernelFailure.Match(kernelLockup.ReplaceAll(news, nil)); failed || kernelWarning.Match(news) {
			_, _ = (&prefixer{w: os.Stderr, prefix: fmt.Sprintf("[kernel %d] ", i+1)}).Write(news)
			g.condemn()
			if failed {
				err = errors.Join(err, fmt.Errorf("the kernel of guest %d failed", i+1))
			}
		}
	}
	if g.out != "" {
		err = errors.Join(err, os.CopyFS(g.out, os.DirFS(g.path("share"))))
	}
	return err
}

// prepare resets the guests, and boots new ones if there are none or they do not respond.
func (g *guests) prepare(ctx context.Context, checkout, programs string) error {
	reset := func(limit time.Duration) error {
		share := g.path("share")
		if err := errors.Join(os.RemoveAll(share), os.Mkdir(share, 0o700), os.Chmod(share, 0o777), g.connect()); err != nil {
			return err
		}
		return g.chore(ctx, limit, proctest.Command("lab-reset", checkout, programs))
	}
	if g.usable() {
		err := reset(choreLimit)
		if err == nil || ctx.Err() != nil {
			return err
		}
		fmt.Fprintln(os.Stderr, "lab: the guests are wedged:", err)
	}
	if err := g.boot(); err != nil {
		return err
	}
	if err := reset(bootLimit); err != nil {
		log, _ := os.ReadFile(g.path("log"))
		return fmt.Errorf("boot: %w\n%s%s", err, log, bytes.Join(g.consoles(), nil))
	}
	return nil
}

func (g *guests) consoles() [][]byte {
	first, _ := os.ReadFile(g.path("console.1"))
	second, _ := os.ReadFile(g.path("console.2"))
	return [][]byte{first, second}
}

// chore runs one of the lab's own scripts on both guests.
func (g *guests) chore(ctx context.Context, limit time.Duration, c proctest.Cmd) error {
	return onEach(2, func(guest int) error { return g.exec(ctx, guest, limit, c, os.Stderr) })
}

func onEach(guests int, f func(guest int) error) error {
	errs := make([]error, guests)
	var wg sync.WaitGroup
	for i := range errs {
		wg.Go(func() {
			if err := f(i + 1); err != nil {
				errs[i] = fmt.Errorf("guest %d: %w", i+1, err)
			}
		})
	}
	wg.Wait()
	return errors.Join(errs...)
}

// exec runs a command on a guest. Guests that cannot even kill it are condemned.
func (g *guests) exec(ctx context.Context, guest int, limit time.Duration, c proctest.Cmd, out io.Writer) error {
	ctx, cancel := context.WithTimeoutCause(ctx, limit, fmt.Errorf("no end after %v", limit))
	defer cancel()
	launch, ended := g.client.Launcher(guest), make(chan error, 1)
	go func() {
		p, err := launch(c, out, out)
		if err == nil {
			_ = p.Close()
			context.AfterFunc(ctx, func() { _ = p.Signal(syscall.SIGKILL) })
			err = p.Wait()
		}
		ended <- err
	}()
	select {
	case err := <-ended:
		return err
	case <-ctx.Done():
	}
	select {
	case <-ended: //nolint:errcheck // it was killed, for the reason returned below
	case <-time.After(killLimit):
		g.condemn()
	}
	return context.Cause(ctx)
}

func runShell(ctx context.Context, o *options, commands []string) error {
	dir, err := workingDir()
	if err != nil {
		return err
	}
	g, err := acquire(ctx, o)
	if err != nil {
		return err
	}
	defer g.release()
	return g.job(ctx, checkoutOf(dir), "", func() error {
		return onEach(len(commands), func(guest int) error {
			out := &prefixer{w: os.Stdout}
			if len(commands) > 1 {
				out.prefix = fmt.Sprintf("[%d] ", guest)
			}
			c := proctest.Cmd{Args: []string{"bash", "-c", commands[guest-1]}, Env: o.env, Dir: dir}
			return g.exec(ctx, guest, o.limit, c, out)
		})
	})
}

func workingDir() (string, error) {
	dir, err := os.Getwd()
	if err != nil {
		return "", err
	}
	return filepath.EvalSymlinks(dir)
}

// checkoutOf returns the outermost module that holds dir, or dir itself.
func checkoutOf(dir string) string {
	root := dir
	for ; dir != "/"; dir = filepath.Dir(dir) {
		if _, err := os.Stat(filepath.Join(dir, "go.mod")); err == nil {
			root = dir
		}
	}
	return root
}

// prefixer starts each line with a prefix.
type prefixer struct {
	w       io.Writer
	prefix  string
	midLine bool
}

func (p *prefixer) Write(b []byte) (int, error) {
	var out []byte
	for line := range bytes.Lines(b) {
		if !p.midLine {
			out = append(out, p.prefix...)
		}
		out = append(out, line...)
		p.midLine = line[len(line)-1] != '\n'
	}
	_, err := p.w.Write(out)
	return len(b), err
}
