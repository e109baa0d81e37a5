//go:build linux && !race

package outside

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/ringlane/ringlane/internal/testing/labtest"
	"github.com/ringlane/ringlane/internal/testing/model"
	"github.com/ringlane/ringlane/internal/testing/proctest"
	"github.com/ringlane/ringlane/internal/testing/release"
	"github.com/ringlane/ringlane/transport"
)

// A network is a network's name and, after a colon, its Options.Links.
type network string

// allows reports whether the network may use the link.
func (n network) allows(link string) bool {
	name, links, limited := strings.Cut(string(n), ":")
	if limited {
		return strings.Contains(links, link)
	}
	return name == "tcp" || name == link
}

// A pairing runs testdata/release/peer from both versions against each other.
type pairing struct {
	peer     map[release.Version]func(args ...string) proctest.Cmd
	networks []network
	links    []string // those that reach the listener, the fastest first
	address  func() string
	start    func(testing.TB, proctest.Cmd) *proctest.Proc // starts a listener
	// versions lists the pairs of dialer and listener to try.
	versions [][2]release.Version
}

var (
	mixed = [][2]release.Version{{release.First, release.Today}, {release.Today, release.First}}
	// In every, the first release with itself shows that the test expects what it did.
	every = append([][2]release.Version{{release.First, release.First}, {release.Today, release.Today}}, mixed...)
)

func peers(t *testing.T) map[release.Version]func(args ...string) proctest.Cmd {
	return map[release.Version]func(...string) proctest.Cmd{release.First: release.First.Cmd(t, "peer"), release.Today: release.Today.Cmd(t, "peer")}
}

// run tries every pair of networks that have a link in common.
func (p pairing) run(t *testing.T) {
	for _, listenOn := range p.networks {
		t.Run("listen="+string(listenOn), func(t *testing.T) {
			addresses := map[release.Version]string{}
			for v, peer := range p.peer {
				addresses[v] = p.start(t, peer("listen", string(listenOn), p.address())).Line()
			}
			for _, dialOn := range p.networks {
				best := slices.IndexFunc(p.links, func(link string) bool { return dialOn.allows(link) && listenOn.allows(link) })
				if best < 0 {
					continue
				}
				for _, v := range p.versions {
					dial, want := p.peer[v[0]]("dial", string(dialOn), addresses[v[1]]), []string{p.links[best]}
					if v[0] != v[1] && dialOn.allows("tcp") && listenOn.allows("tcp") {
						// The versions recognise each other in different ways, so there is no answer to wait for.
						dial, want = dial.WithEnv("RINGLANE_HANDSHAKE_TIMEOUT="), append(want, "tcp")
					}
					t.Run(fmt.Sprintf("dial=%s/%s to %s", dialOn, v[0], v[1]), func(t *testing.T) {
						if v == [2]release.Version{release.Today, release.First} && dialOn.allows("tcp") && !listenOn.allows("tcp") {
							checkLink(t, dialUntilResetInTime(t, dial), want...)
						} else {
							checkLink(t, dialOnce(t, dial), want...)
						}
					})
				}
			}
		})
	}
}

// dialOnce runs a dialer, and returns its report.
func dialOnce(t *testing.T, dial proctest.Cmd) string {
	got := strings.TrimSpace(proctest.Run(t, dial.Under("timeout", "-s", "QUIT", "100"))) // a hang prints its stacks
	t.Log(got)
	return got
}

// dialUntilResetInTime is dialOnce for a listener of the first release that takes no plain TCP. A process's
// first dial turns to the old handshake only if that listener's reset comes at once, and a busy host can delay it.
func dialUntilResetInTime(t *testing.T, dial proctest.Cmd) string {
	for deadline := time.Now().Add(time.Minute); ; {
		got := dialOnce(t, dial)
		if !strings.HasPrefix(got, "no connection:") || time.Now().After(deadline) {
			return got
		}
	}
}

// checkLink checks that a dialer reports both ends on the same one of the links.
func checkLink(t *testing.T, got string, links ...string) {
	if !slices.ContainsFunc(links, func(link string) bool { return got == link+" "+link }) {
		t.Errorf("the ends say %q, want both on one of %v", got, links)
	}
}

func TestFirstRelease(t *testing.T) {
	// A dial would otherwise settle for TCP when a busy host delays the handshake.
	t.Setenv("RINGLANE_HANDSHAKE_TIMEOUT", "30s")
	local := pairing{peer: peers(t), start: proctest.Start, versions: every, address: func() string { return "127.0.0.1:0" }}

	t.Run("shm", func(t *testing.T) {
		p := local
		p.networks, p.links = []network{"tcp", "shm", "tcp:shm", "tcp:tcp"}, []string{"shm", "tcp"}
		p.run(t)
	})
	t.Run("IPv6", func(t *testing.T) {
		p := local
		p.networks, p.links, p.address = []network{"tcp", "shm"}, []string{"shm", "tcp"}, func() string { return "[::1]:0" }
		p.run(t)
	})
	t.Run("socket path", func(t *testing.T) {
		p := local
		p.networks, p.links, p.address = []network{"shm"}, []string{"shm"}, func() string { return filepath.Join(t.TempDir(), "s") }
		p.run(t)
	})
	t.Run("device model", func(t *testing.T) {
		model.Start(t)
		p := local
		p.networks, p.links = []network{"tcp", "rdma", "tcp:rdma", "tcp:rdma,tcp", "tcp:shm,rdma"}, []string{"shm", "rdma", "tcp"}
		p.run(t)
	})
	t.Run("a late reset", func(t *testing.T) {
		listener := proctest.Start(t, local.peer[release.First]("listen", "shm", local.address()))
		address := listener.Line()
		// dial holds the listener up for longer than a first dial waits.
		dial := func() *transport.Conn {
			listener.Signal(syscall.SIGSTOP)
			defer time.AfterFunc(time.Second, func() { listener.Signal(syscall.SIGCONT) }).Stop()
			defer listener.Signal(syscall.SIGCONT)
			c, err := transport.Dial("tcp", address)
			if err != nil {
				t.Fatal(err)
			}
			t.Cleanup(func() { _ = c.Close() })
			return c.(*transport.Conn)
		}
		if c := dial(); c.Link() == transport.LinkTCP {
			if _, err := c.Read(make([]byte, 1)); !errors.Is(err, syscall.ECONNRESET) {
				t.Fatalf("the first connection: %v, want a reset", err)
			}
		}
		for range 2 {
			if c := dial(); c.Link() != transport.LinkSHM {
				t.Errorf("a later connection is on %v: %v", c.Link(), c.Fallback())
			}
		}
	})
	t.Run("another user", func(t *testing.T) {
		if os.Geteuid() != 0 {
			t.Skip("needs root, to change user")
		}
		for _, v := range mixed {
			for listenOn, links := range map[string][]string{"tcp": {"shm", "tcp"}, "shm": {"shm"}} {
				address := proctest.Start(t, local.peer[v[1]]("listen", listenOn, local.address())).Line()
				dial := dialOnce
				if v[1] == release.First && listenOn == "shm" {
					dial = dialUntilResetInTime
				}
				checkLink(t, dial(t, local.peer[v[0]]("dial", "tcp", address).AsNobody()), links...)
			}
		}
	})
}

func TestLabFirstRelease(t *testing.T) {
	labtest.Need(t)
	t.Setenv("RINGLANE_HANDSHAKE_TIMEOUT", "30s")
	pairing{
		peer: peers(t), start: labtest.Peer.Start, versions: mixed,
		networks: []network{"tcp", "rdma", "tcp:rdma"}, links: []string{"rdma", "tcp"},
		address: func() string { return labtest.Peer.IPv4().String() + ":0" },
	}.run(t)
}

func TestFirstReadmeExample(t *testing.T) {
	tree, err := release.First.Tree(t.Context())
	if err != nil {
		t.Fatal(err)
	}
	dir := t.TempDir()
	write(t, filepath.Join(dir, "main.go"), readmeExample(t, tree))
	program := filepath.Join(dir, "example")
	if err := release.Today.Build(t.Context(), dir, program); err != nil {
		t.Fatal(err)
	}
	for range 20 {
		if got := run(t, dir, patient, program); got != "hello over shm" {
			t.Fatalf("the example printed %q", got)
		}
	}
}
