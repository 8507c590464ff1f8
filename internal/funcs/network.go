package funcs

import (
	"errors"
	"fmt"
	"math/big"
	"net"
	"regexp"
	"strings"
	"sync"

	"github.com/apparentlymart/go-cidr/cidr"
	ctycidr "github.com/hashicorp/go-cty-funcs/cidr"
	"github.com/zclconf/go-cty/cty"
	"github.com/zclconf/go-cty/cty/function"
	"github.com/zclconf/go-cty/cty/gocty"
)

func networkFunctions() table {
	return table{
		"cidrcontains": onNetwork(cty.Bool, cidrContains, str("containing_prefix"), str("contained_ip_or_prefix")),
		"cidrhost":     onNetwork(cty.String, cidrHost, str("prefix"), num("hostnum")),
		"cidrnetmask":  onNetwork(cty.String, cidrNetmask, str("prefix")),
		"cidrsubnet":   onNetwork(cty.String, cidrSubnet, str("prefix"), num("newbits"), num("netnum")),
		"cidrsubnets": like(ctycidr.SubnetsFunc, cty.List(cty.String), func(args []cty.Value) (cty.Value, error) {
			return ctycidr.Subnets(cty.StringVal(withoutLeadingZeros(args[0].AsString())), args[1:]...)
		}),
	}
}

var leadingZeros = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`(^|[.:/])0+([[:xdigit:]])`) })

// withoutLeadingZeros lets 010.0.0.0 mean 10.0.0.0, as the language does. Package net refuses it.
func withoutLeadingZeros(address string) string {
	return leadingZeros().ReplaceAllString(address, "$1$2")
}

func parseNetwork(args []cty.Value, i int) (*net.IPNet, error) {
	_, network, err := net.ParseCIDR(args[i].AsString())
	if err != nil {
		_, network, err = net.ParseCIDR(withoutLeadingZeros(args[i].AsString()))
	}
	if err != nil {
		return nil, function.NewArgErrorf(i, "invalid CIDR expression %q: expected an address and a prefix length, such as 10.0.0.0/16", args[i].AsString())
	}
	return network, nil
}

// onNetwork makes a function whose first argument is a prefix in CIDR notation.
func onNetwork(result cty.Type, impl func(*net.IPNet, []cty.Value) (cty.Value, error), params ...function.Parameter) function.Function {
	return define(result, func(args []cty.Value) (cty.Value, error) {
		network, err := parseNetwork(args, 0)
		if err != nil {
			return cty.NilVal, err
		}
		return impl(network, args)
	}, params...)
}

func wholeNumber(args []cty.Value, i int) (*big.Int, error) {
	number := args[i].AsBigFloat()
	if !number.IsInt() {
		return nil, function.NewArgErrorf(i, "value must be a whole number")
	}
	whole, _ := number.Int(nil)
	return whole, nil
}

func cidrHost(network *net.IPNet, args []cty.Value) (cty.Value, error) {
	number, err := wholeNumber(args, 1)
	if err != nil {
		return cty.NilVal, err
	}
	host, err := cidr.HostBig(network, number)
	return cty.StringVal(host.String()), err
}

func cidrNetmask(network *net.IPNet, _ []cty.Value) (cty.Value, error) {
	if network.IP.To4() == nil {
		return cty.NilVal, errors.New("only IPv4 networks have a netmask")
	}
	return cty.StringVal(net.IP(network.Mask).String()), nil
}

func cidrSubnet(network *net.IPNet, args []cty.Value) (cty.Value, error) {
	var bits int
	if err := gocty.FromCtyValue(args[1], &bits); err != nil {
		return cty.NilVal, function.NewArgError(1, err)
	}
	number, err := wholeNumber(args, 2)
	if err != nil {
		return cty.NilVal, err
	}
	subnet, err := cidr.SubnetBig(network, bits, number)
	if err != nil {
		return cty.NilVal, err
	}
	return cty.StringVal(subnet.String()), nil
}

func cidrContains(network *net.IPNet, args []cty.Value) (cty.Value, error) {
	inner := args[1].AsString()
	first := net.ParseIP(withoutLeadingZeros(inner))
	last := first
	if strings.Contains(inner, "/") {
		subnet, err := parseNetwork(args, 1)
		if err != nil {
			return cty.NilVal, err
		}
		first, last = cidr.AddressRange(subnet)
	}
	if first == nil {
		return cty.NilVal, function.NewArgErrorf(1, "%q is not an IP address or prefix", inner)
	}
	if (first.To4() == nil) != (network.IP.To4() == nil) {
		return cty.NilVal, fmt.Errorf("%s and %s are of different address families", network, inner)
	}
	return cty.BoolVal(network.Contains(first) && network.Contains(last)), nil
}
