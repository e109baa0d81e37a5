//go:build linux

package agent

import (
	"errors"
	"io"
	"net"
	"strings"
	"syscall"
	"testing"

	"github.com/ringlane/ringlane/internal/testing/leaktest"
	"github.com/ringlane/ringlane/internal/testing/proctest"
)

func serve(t *testing.T) (*Client, net.Conn) {
	near, far := net.Pipe()
	go func() { _ = Serve(far, map[int]proctest.Launcher{2: proctest.Launch}) }()
	t.Cleanup(func() { near.Close() })
	return NewClient(near, near), near
}

func TestProcessesShareTheStream(t *testing.T) {
	leaktest.Check(t)
	client, line := serve(t)
	if _, err := io.WriteString(line, `{"ID":1,"Kind":"sta`); err != nil { // from a client that was killed
		t.Fatal(err)
	}
	deaf := proctest.StartWith(t, client.Launcher(2), proctest.Command("sleep", "1000"))
	deaf.Send(strings.Repeat("x", 256<<10))
	cat := proctest.StartWith(t, client.Launcher(2), proctest.Shell("cat; echo $WORD >&2; exit 3").WithEnv("WORD=bye"))
	cat.Send("a")
	cat.Send("b")
	cat.CloseStdin()
	deaf.Signal(syscall.SIGTERM)
	for p, want := range map[*proctest.Proc]proctest.ExitError{cat: {Code: 3}, deaf: {Code: -1, Signal: syscall.SIGTERM}} {
		if got, ok := errors.AsType[*proctest.ExitError](p.Wait()); !ok || *got != want {
			t.Errorf("got %v, want %v", p.Wait(), &want)
		}
	}
	if got := cat.Stdout() + "|" + cat.Stderr(); got != "a\nb\n|bye\n" {
		t.Errorf("got output %q", got)
	}
}

func TestFailures(t *testing.T) {
	leaktest.Check(t)
	client, line := serve(t)
	for guest, want := range map[int]string{1: "cannot be reached", 2: "not found"} {
		if _, err := client.Launcher(guest)(proctest.Command("no-such-program"), io.Discard, io.Discard); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("guest %d: got %v, want %q", guest, err, want)
		}
	}
	p := proctest.StartWith(t, client.Launcher(2), proctest.Command("sleep", "1000"))
	line.Close()
	if err := p.Wait(); err == nil || !strings.Contains(err.Error(), "lost the lab's agent") {
		t.Errorf("got %v after the stream ended", err)
	}
}
