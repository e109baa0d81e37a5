//go:build linux

package shm

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/ringlane/ringlane/internal/testing/proctest"
	"github.com/ringlane/ringlane/mmap"
	"github.com/ringlane/ringlane/transport/internal/link"
	"github.com/ringlane/ringlane/transport/internal/reason"
)

func TestMain(m *testing.M) { proctest.Main(m) }

var dirServer = proctest.Register("dir-server", func(args []string) error {
	s, err := ServeDir(args[0], DirPrefix+args[1], func(c *Caller) { c.Dismiss(nil) })
	if err != nil {
		return err
	}
	fmt.Println("serving")
	_, _ = fmt.Scanln() // until the input ends
	return s.Close()
})

func sharedDir(t *testing.T, mode os.FileMode) string {
	dir := must(os.MkdirTemp("", "ringlane-dir-")) // others cannot enter t.TempDir
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	check(t, os.Chmod(dir, mode))
	return dir
}

func wantSockets(t *testing.T, dir string, want ...string) {
	t.Helper()
	var got []string
	check(t, filepath.WalkDir(dir, func(_ string, e os.DirEntry, err error) error {
		if err == nil && !e.IsDir() {
			got = append(got, e.Name()[len(DirPrefix):])
		}
		return err
	}))
	if fmt.Sprint(got) != fmt.Sprint(want) {
		t.Fatalf("the directory holds %v, want %v", got, want)
	}
}

// Whoever starts or stops next removes a killed listener's socket, and never a live one.
func TestDirCleansItself(t *testing.T) {
	for _, mode := range []os.FileMode{0o777, 0o777 | os.ModeSticky} {
		t.Run(mode.String(), func(t *testing.T) {
			dir := sharedDir(t, mode)
			start := func(name string, asOther bool) *proctest.Proc {
				cmd := dirServer.Cmd(dir, name)
				if asOther && os.Geteuid() == 0 { // only root can become another user
					cmd = cmd.AsNobody()
				}
				p := proctest.Start(t, cmd)
				p.Expect("serving")
				return p
			}
			live := start("a", false)
			start("b", false).Kill()
			other := start("c", true)
			wantSockets(t, dir, "a", "c")
			must(ConnectDir(t.Context(), dir, DirPrefix+"c")).Close()
			live.Kill()
			other.CloseStdin()
			other.Success()
			wantSockets(t, dir)
		})
	}
}

// grant starts a server that gives a lane to each request with the right proof.
func grant(t *testing.T, dir, name string) {
	s := must(ServeDir(dir, name, Requests(func(r link.Request) {
		if !r.Verify(testSecret) {
			r.Refuse(reason.New(reason.Untrusted, "wrong proof"))
		} else if l, err := r.Accept(t.Context(), testSecret, 0, link.Options{}); err == nil {
			Discard(l)
		}
	})))
	t.Cleanup(func() { _ = s.Close() })
}

func dialDir(t *testing.T, dir, name string) error {
	l, err := Dial(t.Context(), must(ConnectDir(t.Context(), dir, name)), testSecret, link.Claim{}, testGeometry, link.Options{})
	if err == nil {
		Discard(l)
	}
	return err
}

// Something else in the common directory's place is neither followed nor in the way.
func TestDirWithoutCommonDir(t *testing.T) {
	dir, elsewhere := sharedDir(t, 0o777|os.ModeSticky), t.TempDir()
	check(t, os.Symlink(elsewhere, filepath.Join(dir, commonDir)))
	grant(t, dir, DirPrefix+"a")
	check(t, dialDir(t, dir, DirPrefix+"a"))
	wantSockets(t, elsewhere)
}

// A request that reaches the listener by way of another socket gets no lane.
func TestDirRefusesRelayedRequests(t *testing.T) {
	dir := sharedDir(t, 0o777)
	grant(t, dir, DirPrefix+"real")
	check(t, dialDir(t, dir, DirPrefix+"real"))
	relay := must(ServeDir(dir, DirPrefix+"relay", func(c *Caller) {
		var answer []byte
		if file, err := c.takeFile(testGeometry); err == nil {
			answer = passOn(t, dir, c.Hello, file)
		}
		c.Dismiss(answer)
	}))
	defer relay.Close()
	if err := dialDir(t, dir, DirPrefix+"relay"); reason.KindOf(err) != reason.Peer {
		t.Fatal(errors.Join(errors.New("want the listener's refusal"), err))
	}
}

func passOn(t *testing.T, dir string, hello []byte, file *mmap.File) []byte {
	defer file.Close()
	sock := must(ConnectDir(t.Context(), dir, DirPrefix+"real"))
	defer sock.Close()
	return must(sock.Ask(t.Context(), hello, file, answerSize))
}
