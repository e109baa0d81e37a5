//go:build linux

package connect

import (
	"crypto/rand"
	"encoding/hex"
	"io"
	"sync"

	"github.com/ringlane/ringlane/internal/shared"
	"github.com/ringlane/ringlane/transport/internal/link"
	"github.com/ringlane/ringlane/transport/internal/link/rdma"
	"github.com/ringlane/ringlane/transport/internal/link/shm"
	"github.com/ringlane/ringlane/transport/internal/reason"
)

// The rendezvous is where dialers reach this very process to ask for lanes. Each
// part is open while a listener, or a connection that was told of it, is.

// processName names the Unix sockets of the rendezvous.
var processName = sync.OnceValue(func() (name [16]byte) {
	_, _ = rand.Read(name[:]) // never fails
	return name
})

func abstractName(name [16]byte) string { return "@ringlane/process/" + hex.EncodeToString(name[:]) }

func fileName(name [16]byte) string { return shm.DirPrefix + hex.EncodeToString(name[:]) }

type part = shared.Resource[io.Closer]

type rdmaPart struct{ *rdma.Rendezvous }

func (p rdmaPart) Close() error {
	p.Rendezvous.Close()
	return nil
}

var (
	shmPart  = part{Open: func() (io.Closer, error) { return shm.Serve(abstractName(processName()), shm.Requests(serveRequest)) }}
	rdmaPort = part{Open: func() (io.Closer, error) {
		r, err := rdma.Listen(serveRequest)
		return rdmaPart{r}, err
	}}
	dirParts = struct {
		sync.Mutex
		byDir map[string]*part
	}{byDir: map[string]*part{}}
)

func dirPart(dir string) *part {
	dirParts.Lock()
	defer dirParts.Unlock()
	if dirParts.byDir[dir] == nil {
		dirParts.byDir[dir] = &part{Open: func() (io.Closer, error) {
			return shm.ServeDir(dir, fileName(processName()), shm.Requests(serveRequest))
		}}
	}
	return dirParts.byDir[dir]
}

// acceptors holds the greeted connections by their ids.
var acceptors = struct {
	sync.Mutex
	byID map[uint64]*acceptor
}{byID: map[uint64]*acceptor{}}

var errUnknown = reason.New(reason.Untrusted, "the request names no connection whose secret it holds")

// serveRequest passes a request to its connection, if it is a new one from that connection's dialer.
func serveRequest(r link.Request) {
	acceptors.Lock()
	a := acceptors.byID[r.Claim().ID]
	acceptors.Unlock()
	if a == nil || !r.Verify(a.secret) || !a.isNewest(r.Claim().Attempt) {
		r.Refuse(errUnknown)
		return
	}
	go a.serve(r)
}
