//go:build linux

package sa

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math"
	"net/netip"
	"os"
	"path"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/internal/abi"
	"github.com/ringlane/ringlane/verbs"
)

// Open returns a client on a port of a device, such as ("mlx5_0", 1). It needs
// the ib_umad module and access to /dev/infiniband/umadN, which is usually
// root's alone.
func Open(device string, port int, config Config) (*Client, error) {
	t, err := openUMAD(device, port, config.GIDIndex)
	if err != nil {
		return nil, fmt.Errorf("sa: open %s port %d: %w", device, port, err)
	}
	c, err := NewClient(t, config)
	if err != nil {
		return nil, errors.Join(err, t.Close())
	}
	return c, nil
}

// umad is the [Transport] over the kernel's user MAD device, which matches
// responses to requests and reassembles those that span datagrams.
type umad struct {
	port     port
	file     *os.File
	agent    uint32
	gidIndex uint8
}

// openUMAD registers an agent that gets the responses to its own requests, and
// any requests with the given methods.
func openUMAD(device string, number int, gidIndex uint8, methods ...Method) (*umad, error) {
	p := port{sysfs: os.DirFS("/sys"), device: device, number: number}
	node, err := p.node()
	if err != nil {
		return nil, err
	}
	file, err := os.OpenFile(path.Join("/dev/infiniband", node), os.O_RDWR|unix.O_NONBLOCK, 0)
	if errors.Is(err, fs.ErrPermission) {
		return nil, fmt.Errorf("%w (run as root, or grant access to that file with a udev rule)", err)
	} else if err != nil {
		return nil, err
	}
	req := abi.MADRegReq2{QPN: GeneralServicesQPN, MgmtClass: classSA, MgmtClassVersion: classVersion, RmppVersion: rmppVersion}
	for _, m := range methods {
		req.MethodMask[m/64] |= 1 << (m % 64)
	}
	if err := registerAgent(file, &req); err != nil {
		return nil, errors.Join(fmt.Errorf("register with %s: %w", node, err), file.Close())
	}
	return &umad{port: p, file: file, agent: req.ID, gidIndex: gidIndex}, nil
}

func (u *umad) Close() error { return u.file.Close() }

func (u *umad) Administrator() (Endpoint, error) { return u.port.administrator() }

func (u *umad) Send(to Endpoint, message []byte, timeout time.Duration) error {
	return u.sendOn(u.file, to, message, timeout)
}

func (u *umad) sendOn(w io.Writer, to Endpoint, message []byte, timeout time.Duration) error {
	index, err := u.port.pkeyIndex(to.PKey)
	if err != nil {
		return err
	}
	write := func() error {
		header := frameHeader(to, timeout)
		header.ID, header.GIDIndex, header.PkeyIndex = u.agent, u.gidIndex, index
		_, err := w.Write(append(abi.Bytes(&header), message...))
		return err
	}
	// Some ports, such as those of virtual functions, refuse an address without a
	// routing header. Sysfs does not say which.
	if err = write(); errors.Is(err, unix.EINVAL) && to.GID == (verbs.GID{}) {
		if gid, ok := u.port.administratorGID(); ok {
			to.GID = gid
			return write()
		}
	}
	return err
}

// frameHeader addresses a datagram. The kernel listens for the response only
// until the timeout.
func frameHeader(to Endpoint, timeout time.Duration) abi.MADHdr {
	millis := (min(timeout, time.Hour) + time.Millisecond - 1).Milliseconds()
	h := abi.MADHdr{TimeoutMs: uint32(millis), SL: to.SL}
	be.PutUint32(abi.Bytes(&h.QPN), to.QPN)
	be.PutUint32(abi.Bytes(&h.Qkey), to.QKey)
	be.PutUint16(abi.Bytes(&h.LID), to.LID)
	if to.GID != (verbs.GID{}) {
		h.GRHPresent, h.GID, h.HopLimit, h.TrafficClass = 1, to.GID, 0xff, to.TrafficClass
		be.PutUint32(abi.Bytes(&h.FlowLabel), to.FlowLabel)
	}
	return h
}

func (u *umad) Receive(ctx context.Context) ([]byte, error) {
	if err := u.file.SetReadDeadline(time.Time{}); err != nil {
		return nil, err
	}
	interrupted := make(chan struct{})
	stop := context.AfterFunc(ctx, func() {
		defer close(interrupted)
		_ = u.file.SetReadDeadline(time.Unix(1, 0)) // fails only after Close, which ends the read too
	})
	defer func() {
		if !stop() {
			<-interrupted
		}
	}()

	frameSize := len(abi.Bytes(new(abi.MADHdr)))
	buf := make([]byte, frameSize+madSize)
	for {
		n, err := u.file.Read(buf)
		header := abi.Decode[abi.MADHdr](buf)
		switch size := int(header.Length); {
		case errors.Is(err, unix.ENOSPC) && size > frameSize+MaxMessageSize:
			// It cannot be dropped unread, so nothing else will arrive.
			return nil, fmt.Errorf("a response of %d bytes exceeds the limit of %d; open a new client and narrow the query: %w", size, MaxMessageSize, err)
		case errors.Is(err, unix.ENOSPC) && size > len(buf):
			buf = make([]byte, size) // the message stays queued
		case err != nil:
			return nil, err
		case header.Status == 0 && n >= frameSize: // else one of our requests, returned as timed out
			return buf[frameSize:n], nil
		}
	}
}

// port reads what sysfs says about a device's port.
type port struct {
	sysfs  fs.FS
	device string
	number int
}

func (p port) read(name string) string {
	b, _ := fs.ReadFile(p.sysfs, name) // to every caller, a missing file is a value that does not match
	return strings.TrimSpace(string(b))
}

func (p port) attribute(name string) string {
	return p.read(path.Join("class/infiniband", p.device, "ports", strconv.Itoa(p.number), name))
}

// node returns the name of the port's user MAD device.
func (p port) node() (string, error) {
	dirs, _ := fs.Glob(p.sysfs, "class/infiniband_mad/umad*") // the pattern is valid
	for _, dir := range dirs {
		if p.read(dir+"/ibdev") == p.device && p.read(dir+"/port") == strconv.Itoa(p.number) {
			return path.Base(dir), nil
		}
	}
	return "", fmt.Errorf("it has no user MAD device (check the name and the port with ibstat, and run `modprobe ib_umad`): %w", fs.ErrNotExist)
}

// administrator is read for each request, since a standby manager may take over.
func (p port) administrator() (Endpoint, error) {
	if p.attribute("link_layer") == "Ethernet" {
		return Endpoint{}, fmt.Errorf("%w: %s is on Ethernet, and only InfiniBand subnets have one", ErrNoAdministrator, p.device)
	}
	lid, lidErr := strconv.ParseUint(p.attribute("sm_lid"), 0, 16)
	sl, slErr := strconv.ParseUint(p.attribute("sm_sl"), 0, 4)
	if lidErr != nil || slErr != nil || lid == 0 {
		return Endpoint{}, fmt.Errorf("%w: no subnet manager has configured the port (check the cable with ibstat, and start opensm)", ErrNoAdministrator)
	}
	return Endpoint{LID: uint16(lid), SL: uint8(sl), PKey: defaultPKey, QPN: GeneralServicesQPN, QKey: GeneralServicesQKey}, nil
}

// administratorGID returns the subnet's prefix with the GUID that every administrator answers to.
func (p port) administratorGID() (verbs.GID, bool) {
	const wellKnownGUID = 1<<57 | 2 // IB_SA_WELL_KNOWN_GUID
	own, err := netip.ParseAddr(p.attribute("gids/0"))
	gid := verbs.GID(own.As16())
	be.PutUint64(gid[8:], wellKnownGUID)
	return gid, err == nil
}

const (
	defaultPKey   = 0xffff
	partitionMask = 0x7fff // the top bit is the kind of membership
)

// pkeyIndex finds a partition in the port's table. Zero is the default partition.
func (p port) pkeyIndex(pkey uint16) (uint16, error) {
	want := uint64(cmp.Or(pkey&partitionMask, defaultPKey&partitionMask))
	for i := range uint16(math.MaxUint16) {
		entry, err := strconv.ParseUint(p.attribute("pkeys/"+strconv.Itoa(int(i))), 0, 16)
		if err != nil {
			break
		}
		if entry&partitionMask == want {
			return i, nil
		}
	}
	return 0, fmt.Errorf("the port is not in partition %#04x; add it in the subnet manager's configuration: %w", want, unix.ENETUNREACH)
}
