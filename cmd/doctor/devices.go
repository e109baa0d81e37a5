//go:build linux

package main

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"path"
	"slices"
	"strings"

	"github.com/ringlane/ringlane/cm"
	"github.com/ringlane/ringlane/internal/units"
	"github.com/ringlane/ringlane/verbs"
	"github.com/ringlane/ringlane/verbs/conformance"
)

const (
	cmNode          = "/dev/infiniband/rdma_cm"
	passDevices     = "# Docker: --device /dev/infiniband; Kubernetes: an RDMA device plugin"
	importLibverbs  = "go get github.com/ringlane/ringlane/verbs/libibverbs  # and import it as _ in your program"
	showKernelLog   = "sudo dmesg | tail -n 30  # the driver's side of it"
	withoutRDMALink = "export RINGLANE_LINKS=shm,tcp  # to do without rdma meanwhile"
)

// An endpoint is an address at which the rdma link should work.
type endpoint struct {
	device string
	port   string // such as "mlx5_0/1"
	ip     netip.Addr
}

// checkDevices examines the devices, and returns an endpoint for each port that is fit for use.
func (e *exam) checkDevices(ctx context.Context) (usable []endpoint) {
	all, err := verbs.Devices()
	if err != nil {
		e.add(failure, "devices", "", err.Error(), "ls -l /sys/class/infiniband_verbs")
		return nil
	}
	var names []string
	for _, d := range all {
		if names = append(names, d.Name); e.device == "" || e.device == d.Name {
			usable = append(usable, e.checkDevice(ctx, d)...)
		}
	}
	driverless := e.checkModules(names)
	switch {
	case len(e.Devices) > 0:
	case len(all) > 0:
		e.add(failure, "devices", "", fmt.Sprintf("there is no device %q among %q", e.device, names), "doctor -device "+quote(names[0]))
	case e.device != "" || e.conformance:
		e.add(failure, "devices", "", "there is no RDMA device to test", e.softRoCE()...)
	case !driverless:
		e.add(note, "devices", "", "no RDMA device, so connections to other hosts use tcp. "+
			"Soft-RoCE makes one of any Ethernet card, for development rather than speed", e.softRoCE()...)
	}
	return usable
}

func (h host) softRoCE() []string {
	return append(h.loadModule("rdma_rxe"), "sudo rdma link add rxe0 type rxe netdev "+quote(h.mainInterface()))
}

// rdmaModules names the module that adds RDMA to a network driver.
var rdmaModules = map[string]string{
	"mlx5_core": "mlx5_ib", "mlx4_core": "mlx4_ib", "bnxt_en": "bnxt_re", "ice": "irdma", "qede": "qedr", "cxgb4": "iw_cxgb4",
}

// checkModules looks for cards that could have a device and do not, and reports whether it found any.
func (e *exam) checkModules(devices []string) (found bool) {
	const check = "modules"
	for _, name := range e.list("sys/class/infiniband") {
		if !slices.Contains(devices, name) {
			found = true
			e.add(failure, check, name, "the kernel has the device but does not offer it to programs", "sudo modprobe ib_uverbs")
		}
	}
	for _, driver := range e.list("sys/bus/pci/drivers") {
		module, dir := rdmaModules[driver], path.Join("sys/bus/pci/drivers", driver)
		if module == "" || e.exists("sys/module/"+module) {
			continue
		}
		cards := e.list(dir)
		if i := slices.IndexFunc(cards, func(name string) bool { return strings.Contains(name, ":") }); i >= 0 {
			found = true
			e.add(warning, check, cards[i], "this "+driver+" card may be able to do RDMA, but "+module+" is not loaded", e.loadModule(module)...)
		}
	}
	return found
}

func (e *exam) checkDevice(ctx context.Context, d verbs.Device) []endpoint {
	e.Devices = append(e.Devices, device{Name: d.Name, Node: d.Node, GUID: d.GUID.String()})
	entry := &e.Devices[len(e.Devices)-1]
	c, err := d.Open()
	if err != nil {
		e.cannotOpen(d, err)
		return nil
	}
	defer c.Close()
	a := c.Attr()
	entry.Provider, entry.Firmware = c.Provider(), a.Firmware
	entry.Model = strings.TrimSpace(fmt.Sprintf("%04x:%04x %s", a.VendorID, a.PartID, e.read(path.Join("sys/class/infiniband", d.Name, "board_id"))))
	if node := d.NUMANode(); node >= 0 {
		entry.NUMANode = &node
	}
	entry.Limits = &limits{
		QueuePairs: a.MaxQP, WorkRequests: a.MaxQPWR, ScatterGather: a.MaxSGE,
		CompletionQueues: a.MaxCQ, Completions: a.MaxCQE, Regions: a.MaxMR,
		InitiatorDepth: a.MaxInitiatorDepth, ResponderResources: a.MaxResponderResources, Atomics: a.Atomics,
	}
	e.add(ok, "access", d.Name, "opened with the "+c.Provider()+" provider")
	if entry.Ports, err = describePorts(c); err != nil {
		e.add(failure, "port", d.Name, err.Error(), showKernelLog)
		return nil
	}

	var usable []endpoint
	for _, p := range entry.Ports {
		if end, fit := e.checkPort(d.Name, p); fit {
			usable = append(usable, end)
		}
	}
	if !slices.ContainsFunc(entry.Ports, port.active) {
		if e.conformance {
			e.add(failure, "conformance", d.Name, "no port is active, so the suite cannot run", "rdma link show")
		}
		return nil
	}
	if entry.Works = e.selfTest(ctx, c); entry.Works == nil {
		usable = nil
	}
	if e.conformance {
		e.runConformance(ctx, c)
	}
	return usable
}

func (e *exam) cannotOpen(d verbs.Device, err error) {
	const check = "access"
	switch {
	case errors.Is(err, verbs.ErrPermission):
		e.add(failure, check, d.Name, "this user may not open "+d.Node, "sudo chmod 0666 "+quote(d.Node), passDevices)
	case errors.Is(err, verbs.ErrNoDevice):
		e.add(failure, check, d.Name, d.Node+" is missing", "sudo udevadm trigger --subsystem-match=infiniband_verbs", passDevices)
	case errors.Is(err, verbs.ErrNoProvider) && os.Getenv("RINGLANE_PROVIDER") != "":
		e.add(warning, check, d.Name, "doctor does not have the provider that RINGLANE_PROVIDER names", "env -u RINGLANE_PROVIDER doctor")
	case errors.Is(err, verbs.ErrNoProvider):
		e.add(warning, check, d.Name, "no native provider drives this card; a program can use it through libibverbs, but doctor cannot test it",
			"sudo apt-get install ibverbs-providers", importLibverbs)
	case errors.Is(err, errors.ErrUnsupported):
		e.add(warning, check, d.Name, err.Error(), "sudo apt-get install ibverbs-providers", importLibverbs)
	default:
		e.add(failure, check, d.Name, err.Error(), cureFor(err)...)
	}
}

// cureFor returns the fix for an error from a device.
func cureFor(err error) []string {
	if errors.Is(err, verbs.ErrLockedMemory) {
		return raiseLockedMemory
	}
	return []string{showKernelLog, withoutRDMALink}
}

func describePorts(c *verbs.Context) ([]port, error) {
	gids, err := c.GIDs()
	if err != nil {
		return nil, err
	}
	local, _ := c.LocalGIDs() // if they are unknown, the addresses come from the interfaces
	var ports []port
	for n := 1; n <= c.Attr().Ports; n++ {
		a, err := c.QueryPort(uint8(n))
		if err != nil {
			return nil, err
		}
		p := port{
			Number: n, State: a.State.String(), LinkLayer: a.LinkLayer.String(),
			MTU: a.ActiveMTU.Bytes(), MaxMTU: a.MaxMTU.Bytes(), LID: int(a.LID), GIDs: []gid{},
		}
		for _, g := range gids {
			if int(g.Port) == n {
				entry := gid{Index: g.Index, Address: g.GID.Addr(), Type: g.Type.String()}
				if slices.Contains(local, g) { // another namespace's index means nothing here
					entry.Interface = interfaceName(g.IfIndex)
				}
				p.GIDs = append(p.GIDs, entry)
			}
		}
		ports = append(ports, p)
	}
	return ports, nil
}

func (p port) active() bool { return p.State == verbs.PortActive.String() }

// checkPort returns where the port can be reached by IP address, which is how connections are made.
func (e *exam) checkPort(device string, p port) (end endpoint, fit bool) {
	const check = "port"
	end.device, end.port = device, fmt.Sprintf("%s/%d", device, p.Number)
	infiniBand := p.LinkLayer == verbs.InfiniBand.String()
	interfaces := e.interfacesOf(device, p.Number)
	var ips []netip.Addr
	for _, g := range p.GIDs {
		if g.Interface != "" {
			interfaces = append(interfaces, g.Interface)
			if g.Type != verbs.GIDTypeIB.String() {
				ips = append(ips, g.Address)
			}
		}
	}
	if len(ips) == 0 { // InfiniBand and iWARP have no IP addresses among their GIDs
		for _, name := range interfaces {
			ips = append(ips, addressesOf(name)...)
		}
	}
	ips = slices.DeleteFunc(ips, netip.Addr.IsLinkLocalUnicast)
	slices.SortFunc(ips, netip.Addr.Compare) // IPv4 first
	netdev := quote(append(interfaces, "INTERFACE")[0])

	switch {
	case infiniBand && p.State == verbs.PortInit.String():
		e.add(warning, check, end.port, "the link is up, but no subnet manager has configured it", "sudo systemctl start opensm  # on one host of the subnet")
	case !p.active() && infiniBand:
		e.add(warning, check, end.port, "the port is "+p.State, "ibstat "+quote(device)+"  # then check the cable and the switch")
	case !p.active():
		e.add(warning, check, end.port, "the port is "+p.State, "sudo ip link set "+netdev+" up  # and check the cable")
	case len(ips) == 0:
		var fix []string
		if infiniBand {
			fix = e.loadModule("ib_ipoib")
		}
		e.add(warning, check, end.port, "the port has no IP address in this network namespace, so no connection can use it",
			append(fix, "sudo ip address add ADDRESS/PREFIX dev "+netdev, "# a container needs the host's network, or an interface of this card")...)
	default:
		end.ip, fit = ips[0], true
		e.add(ok, check, end.port, fmt.Sprintf("active at %v", end.ip))
		if !infiniBand && p.MTU < p.MaxMTU {
			const headers = 104 // IPv6, UDP and RoCE, rounded up
			e.add(note, "mtu", end.port, fmt.Sprintf("packets carry %d bytes and could carry %d", p.MTU, p.MaxMTU),
				fmt.Sprintf("sudo ip link set %s mtu %d  # only if every host and switch of the network takes that", netdev, p.MaxMTU+headers))
		}
		if slices.ContainsFunc(p.GIDs, func(g gid) bool { return g.Type == verbs.GIDTypeRoCEv2.String() }) {
			e.checkTrafficClass(device, p.Number)
		}
	}
	return end, fit
}

// checkTrafficClass can read the port's default only if someone has made its directory in configfs.
func (e *exam) checkTrafficClass(device string, port int) {
	const check = "class"
	subject := fmt.Sprintf("%s/%d", device, port)
	if class := units.Clean(os.Getenv("RINGLANE_TRAFFIC_CLASS")); class != "" {
		e.add(ok, check, subject, "RINGLANE_TRAFFIC_CLASS is "+class)
	} else if class := e.read(fmt.Sprintf("sys/kernel/config/rdma_cm/%s/ports/%d/default_roce_tos", device, port)); class != "" && class != "0" {
		e.add(ok, check, subject, "the port's default traffic class is "+class)
	} else {
		e.add(note, check, subject, "no traffic class is set here, so packets have the port's default_roce_tos, which starts as 0",
			"export RINGLANE_TRAFFIC_CLASS=104  # only if the fabric is lossless for one DSCP; use four times that DSCP")
	}
}

// selfTest returns nil if the device fails.
func (e *exam) selfTest(ctx context.Context, c *verbs.Context) *works {
	const check = "self-test"
	ctx, cancel := context.WithTimeout(ctx, e.timeout)
	defer cancel()
	found, err := conformance.Probe(ctx, c)
	if err != nil {
		e.add(failure, check, c.Device().Name, err.Error(), cureFor(err)...)
		return nil
	}
	immediate := "works"
	if !found.WriteImm {
		immediate = "is absent"
	}
	e.add(ok, check, c.Device().Name, fmt.Sprintf("wrote to itself and read back; %d inline bytes work, and write with immediate data %s", found.MaxInline, immediate))
	return &works{found.WriteImm, found.MaxInline}
}

func (e *exam) runConformance(ctx context.Context, c *verbs.Context) {
	const check = "conformance"
	for _, test := range conformance.Checks() {
		subject := c.Device().Name + " " + test.Name
		switch err := test.Run(ctx, c); {
		case err == nil:
			e.add(ok, check, subject, "passed")
		case errors.Is(err, errors.ErrUnsupported):
			e.add(note, check, subject, "not run: "+err.Error(), "ibv_devinfo -v -d "+quote(c.Device().Name)+"  # lists what the device has")
		default:
			e.add(failure, check, subject, err.Error(), cureFor(err)...)
		}
	}
}

func (e *exam) checkConnectionManager() (works bool) {
	const check, subject = "access", "rdma_cm"
	channel, err := cm.Open()
	switch {
	case err == nil:
		e.add(ok, check, subject, "opened")
		return channel.Close() == nil
	case errors.Is(err, fs.ErrPermission):
		e.add(failure, check, subject, "this user may not open "+cmNode, "sudo chmod 0666 "+cmNode, passDevices)
	case !errors.Is(err, cm.ErrNoDevice):
		e.add(failure, check, subject, err.Error(), cureFor(err)...)
	case e.exists("sys/class/misc/rdma_cm"):
		e.add(failure, check, subject, cmNode+" is missing", "sudo udevadm trigger --subsystem-match=misc", passDevices)
	default:
		e.add(failure, "modules", subject, "the connection manager is not loaded", "sudo modprobe rdma_ucm")
	}
	return false
}
